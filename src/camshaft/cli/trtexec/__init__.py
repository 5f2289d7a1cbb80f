"""trtexec's command line and log, over camshaft's own API."""
