"""The launcher that gives each run a pod on Kubernetes, and the program in that pod."""
