"""A server whose workers cannot use CUDA, although it never touches CUDA itself."""

import multiprocessing

import model


def work():
    print("serving on", model.load().weight.device)


worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
