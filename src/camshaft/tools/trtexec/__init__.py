"""The files and the arithmetic behind `camshaft trtexec`."""
