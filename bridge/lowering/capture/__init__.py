"""The torch half of the lowering: running a function while its ATen ops are written down."""
