from executor_service.processes.usage_file import UsageReader as UsageFile

__all__ = ["UsageFile"]
