"""The entry point of `baseline.call_function`. Arguments: MODULE.FUNCTION RESULT_PATH JSON_ARGUMENTS"""

import importlib
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF then send nothing
    qualified_name, result_path, arguments = sys.argv[1:]
    module_name, function_name = qualified_name.split(".")
    function = getattr(importlib.import_module(f"support.{module_name}"), function_name)
    Path(result_path).write_text(json.dumps(function(**json.loads(arguments))))
