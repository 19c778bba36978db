"""Python imports this as it starts. It fits the stand-in into each library as soon as that has been imported."""

import importlib
import importlib.util
import sys

PARTS = {
    "torch": "torch_cuda",
    "dgl": "dgl_cuda",
    "pipeline.kernels": "quick_kernels",
    "triton.runtime.interpreter": "triton_launch",
}


class AfterImport:
    def find_spec(self, name, path=None, target=None):
        if name not in PARTS:
            return None
        spec = next(filter(None, (each.find_spec(name, path) for each in sys.meta_path if each is not self)), None)
        if spec:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                importlib.import_module(f"tests.gpu.standin.{PARTS[name]}").install(module)

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AfterImport())
