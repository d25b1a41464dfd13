"""Where the processes and files of a run live: beside the executor, or in a pod."""
