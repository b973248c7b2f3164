"""Making a pretrained dense model routed: calibrate, skip layers, split FFNs, heal, and measure what it cost."""
