"""The machine: its devices, launchers, executable cache and faults. Nothing here knows a graph."""
