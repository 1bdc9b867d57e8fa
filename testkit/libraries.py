"""Spares threadpoolctl from searching the process for libraries when none has been loaded since its last search.

A run asks for the libraries about ten times. In a process that has imported all that the tests use, each search reads
thousands of lines of /proc/self/maps, and together they take longer than a small run's own work.
"""

import re
from pathlib import Path

from threadpoolctl import ThreadpoolController


def _size_of_loaded_code():
    """In kB. It grows with every library that is loaded. None if the system does not tell."""
    found = re.search(r"VmLib:\s*([1-9]\d*)", Path("/proc/self/status").read_text())
    return int(found[1]) if found else None


def remember_searches():
    """Only the libraries' paths are remembered. Their settings are still read and changed in the libraries."""
    search = getattr(ThreadpoolController, "_find_libraries_with_linux", None)
    if search is None:  # Older versions search in a quicker way.
        return
    paths_by_size = {}

    def search_unless_known(controller):
        size = _size_of_loaded_code()
        if size is not None and size in paths_by_size:
            for path in paths_by_size[size]:
                controller._make_controller_from_path(path)
        else:
            search(controller)
            paths_by_size[size] = [library.filepath for library in controller.lib_controllers]

    ThreadpoolController._find_libraries_with_linux = search_unless_known
