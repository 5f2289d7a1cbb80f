"""Runs in the server's venv: sends the requests that stdin holds, all at once, and answers on stdout.

Arrays travel as the bytes of `.npy` files, since the two sides have different versions of NumPy.
"""

import io
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

PROTOCOLS = {"http": (http, "127.0.0.1:8000"), "grpc": (grpc, "127.0.0.1:8001")}


def as_bytes(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def main(protocol, model, version):
    library, address = PROTOCOLS[protocol]
    requests = pickle.load(sys.stdin.buffer)
    together = threading.Barrier(len(requests))

    def call(request):
        inputs = []
        for name, content in request.items():
            array = np.load(io.BytesIO(content))
            inputs.append(library.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array)
        with library.InferenceServerClient(address) as client:
            together.wait()
            try:
                result = client.infer(model, inputs, model_version=version)
            except InferenceServerException as error:
                return str(error)
        response = result.get_response(as_json=True) if library is grpc else result.get_response()
        return {output["name"]: as_bytes(result.as_numpy(output["name"])) for output in response["outputs"]}

    with ThreadPoolExecutor(len(requests)) as callers:
        pickle.dump(list(callers.map(call, requests)), sys.stdout.buffer)


if __name__ == "__main__":
    main(*sys.argv[1:])
