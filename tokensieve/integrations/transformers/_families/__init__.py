"""The first step of a request, which reads where a prompt has its images and videos.

`registry` finds a model's family, and `parts` the modules that we call. `base` lists what a family
must tell about a prompt, in terms of `layout`. The other modules each answer for one family.
"""
