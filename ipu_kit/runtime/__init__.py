"""The entry points behind `IpuStrategy`, and the comparison with eager PyTorch."""
