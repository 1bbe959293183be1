"""Every patch of another library, and the way into a loader's workers."""
