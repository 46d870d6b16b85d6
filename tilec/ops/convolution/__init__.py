"""Grouped convolution in every direction.

`settings` and `layouts` turn the arguments into a `problem`, `pieces` cuts a large one, and `tuned`
or `reference` plans the kernels. `directions` joins these steps.
"""
