"""The throughput of several threads that call one engine at once, beside as many processes that split the cores."""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

from encoder import encoder, tokens_for

import camshaft

ROUNDS, SECONDS = 5, 1.0


def rate(engine, feed):
    """Calls a second."""
    calls, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < SECONDS:
        engine.run(feed)
        calls += 1
    return calls / elapsed


def built(threads):
    engine = camshaft.build(encoder(), device="cpu", threads=threads, effort=0, verify=False)
    return engine, tokens_for(engine, 1, 128)


def serve(threads, barrier, rates):
    engine, feed = built(threads)
    for _ in range(ROUNDS):
        barrier.wait()
        rates.put(rate(engine, feed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", type=int, default=4)
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    callers, share, context = (
        arguments.callers,
        arguments.cores // arguments.callers,
        multiprocessing.get_context("spawn"),
    )
    barrier, rates = context.Barrier(callers + 1), context.Queue()
    for _ in range(callers):
        context.Process(target=serve, args=(share, barrier, rates)).start()
    engine, feed = built(arguments.cores)
    with ThreadPoolExecutor(callers) as threads:
        for _ in range(ROUNDS):
            barrier.wait()
            apart = sum(rates.get() for _ in range(callers))
            together = sum(threads.map(rate, [engine] * callers, [feed] * callers))
            print(f"calls a second: {together:.0f} by threads, {apart:.0f} by processes ({together / apart:.0%})")
    print(f"{rate(engine, feed):.0f} by one caller on {arguments.cores} cores of {engine.report.device}")


if __name__ == "__main__":
    main()
