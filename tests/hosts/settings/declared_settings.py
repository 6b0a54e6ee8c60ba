"""The settings that a host declares, read from its source. Nothing of the host is imported.

A variable has its own name, a field of vLLM's config is `cache.block_size` or the like, and a key
of `--additional-config`, at any depth, is `ascend.KEY`.
"""

import ast
import re

CONFIG_CLASSES = {
    "attention": "AttentionConfig",
    "cache": "CacheConfig",
    "load": "LoadConfig",
    "lora": "LoRAConfig",
    "mamba": "MambaConfig",
    "model": "ModelConfig",
    "multimodal": "MultiModalConfig",
}
# vllm-ascend also reads settings where it uses them. Parsing all of it would take too long.
_READS_VARIABLE = re.compile(r'os\.(?:getenv|environ\.get)\(\s*"(\w+)"')
_READS_KEY = re.compile(r'additional_config\b[^\n"]{0,12}?(?:\.get\(|\[)\s*"(\w+)"')


def of_vllm(package):
    names = _variables(package)
    for section, class_name in CONFIG_CLASSES.items():
        module = ast.parse((package / f"config/{section}.py").read_text())
        (config,) = (node for node in module.body if getattr(node, "name", "") == class_name)
        names |= {f"{section}.{name}" for name in _fields(config)}
    return names


def of_vllm_ascend(package):
    variables, keys = _variables(package), set()
    for node in ast.walk(ast.parse((package / "ascend_config.py").read_text())):
        match node:
            case ast.ClassDef():
                keys |= _fields(node)
            case ast.Call(ast.Attribute(attr="get"), [ast.Constant(str(key)), *_]):
                keys.add(key)
            case ast.Call(ast.Attribute(attr="_get_config_value"), [_, ast.Constant(key), *_]):
                keys.add(key)
    for source in (path.read_text() for path in package.rglob("*.py")):
        variables.update(_READS_VARIABLE.findall(source))
        keys.update(_READS_KEY.findall(source))
    return variables | {f"ascend.{key}" for key in keys - variables}


def _variables(package):
    for node in ast.parse((package / "envs.py").read_text()).body:
        match node:
            case ast.AnnAssign(ast.Name("environment_variables" | "env_variables"), value=table):
                return {key.value for key in table.keys}
    raise AssertionError(f"{package}/envs.py has no table of variables")


def _fields(config):
    names = {
        node.target.id
        for node in config.body
        if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation)
    }
    return {name for name in names if not name.startswith("_")}
