"""The automatic split: cuts a graph into pipeline stages that fit."""
