"""The threads that touch a run's files, which may lie on a slow shared volume."""

from concurrent.futures import ThreadPoolExecutor

FILE_THREADS = ThreadPoolExecutor(8, "runtally-files")
