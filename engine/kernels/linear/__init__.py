"""The formats that a linear layer's weights may have, and the rounding that makes some at load time."""
