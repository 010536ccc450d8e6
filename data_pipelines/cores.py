"""How many cores this process may use."""


def usable_cores() -> int:
    """Within its affinity mask and its container's quota."""
    import joblib  # slow to import

    return joblib.cpu_count()
