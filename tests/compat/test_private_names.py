"""The private names of other libraries that qsdk leans on. When a new release drops one, its test here fails."""

import ast
import functools
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import pytest

import qsdk
from support import tiny_llama, tiny_moe

CORE = Path(qsdk.__file__).parent
MODEL = "transformers:PreTrainedModel"
# A module, then attributes from it. `#text` is a name that the code of that object must use.
NAMES = {
    "torch": [
        *(f"torch:_C.{name}" for name in (
            "_is_any_autocast_enabled", "_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_is_tracing",
            "_disabled_torch_function_impl", "DisableTorchFunctionSubclass", "TensorBase.data",
            "_PreserveDispatchKeyGuard", "_set_meta_in_tls_dispatch_include", "_get_privateuse1_backend_name",
            "DispatchKey.PrivateUse1", "_accelerator_isAllocatorInitialized",
        )),
        *(f"torch:ops.aten.{name}" for name in (
            "_unsafe_view", "_has_compatible_shallow_copy_type", "_index_put_impl_", "_copy_from",
            "_convert_weight_to_int4pack_for_cpu", "add.Tensor._schema", "add.Tensor._op_dk",
        )),
        *(f"torch:nn.Module#{name}" for name in (
            "_parameters", "_buffers", "_modules", "_forward_hooks", "_backward_hooks", "_is_full_backward_hook",
            "_apply", "_save_to_state_dict", "_load_from_state_dict", "_load_state_dict_pre_hooks",
            "_forward_pre_hooks", "_global_forward_hooks", "_global_forward_pre_hooks",
        )),
        *(f"torch.utils._pytree:{name}" for name in (
            "register_pytree_node", "MappingKey", "tree_leaves", "tree_map", "tree_map_only",
        )),
        "torch:_weight_int4pack_mm_for_cpu", "torch:_convert_weight_to_int4pack", "torch:_weight_int4pack_mm",
        "torch:_weight_int4pack_mm_with_scales_and_zeros", "torch:_C.DisableTorchFunction",  # the backends' own two
        "torch:Tensor._make_wrapper_subclass", "torch.autograd.forward_ad:_current_level",
        "torch._subclasses.fake_tensor:is_fake", "torch.utils._mode_utils:no_dispatch",
        "torch.utils._python_dispatch:TorchDispatchMode",
        "torch.utils.backend_registration:_setup_privateuseone_for_python_backend", "torch:random#_is_in_bad_fork",
        "torch.nn.modules.module:is_traceable_wrapper_subclass",
        "torch:_C._functorch.is_functorch_wrapped_tensor", "torch:Tensor._version",
        "torch:_C._is_torch_function_mode_enabled", "torch.utils.hooks:RemovableHandle.next_id",
        "torch.distributed.tensor.parallel:ParallelStyle._apply",
    ],
    "transformers": [
        *(f"{MODEL}#{name}" for name in (
            "_is_hf_initialized", "_tied_weights_keys", "_keys_to_ignore_on_load_unexpected", "get_init_context",
            "_attn_implementation", "_experts_implementation", "fusion_config", "_keep_in_fp32_modules_strict",
            "_get_dtype_plan", "_load_pretrained_model", "_is_quantized", "extra_files", "_adjust_bias",
        )),
        *(f"transformers.core_model_loading:{name}" for name in (
            "WeightConverter._scoped_match", "WeightRenaming", "rename_source_key", "apply_renamings",
            "apply_converters", "dot_natural_key", "PrefixChange.was_used", "WeightTransform.reverse_transform",
            "revert_weight_conversion#_weight_conversions",
        )),
        "transformers.conversion_mapping:get_model_conversion_mapping", "transformers.pytorch_utils:Conv1D",
        "transformers:PreTrainedConfig._decode_special_floats", "transformers.integrations:moe#_apply_gate",
        "transformers.integrations:moe#_apply_post_expert_norm",
        "transformers:GenerationMixin._sample#_is_user_defined",
        "transformers:GenerationMixin._sample#_pad_token_tensor",
        "transformers.integrations.hub_kernels:register_kernel_replacements_and_fusions",
        "transformers.quantizers.base:HfQuantizer._process_model_before_weight_loading",
        "transformers.quantizers.base:HfQuantizer._process_model_after_weight_loading",
    ],
    "accelerate": ["accelerate.hooks:add_hook_to_module#_hf_hook", "accelerate.hooks:add_hook_to_module#_old_forward"],
    "peft": [
        "peft.tuners.tuners_utils:BaseTuner._create_and_replace",
        "peft.tuners.tuners_utils:BaseTuner._unload_and_optionally_merge",
        "peft.tuners.lora.layer:ParamWrapper._activate_lora",
    ],
    "diffusers": [
        *(f"diffusers:ModelMixin#{name}" for name in (
            "_keep_in_fp32_modules", "_keys_to_ignore_on_load_unexpected", "_pre_quantization_dtype",
        )),
        "diffusers:ConfigMixin#_internal_dict", "diffusers:ConfigMixin#_class_name",
        "diffusers.quantizers.base:DiffusersQuantizer._process_model_before_weight_loading",
        "diffusers.quantizers.base:DiffusersQuantizer._process_model_after_weight_loading",
    ],
    # backends/qsdk_backends/_triton/interpreter.py is the one module that uses these.
    "triton": [
        f"triton.runtime.interpreter:{name}" for name in (
            "_get_np_dtype", "_patch_lang", "GridExecutor._init_args_hst", "GridExecutor._restore_args_dev",
            *(f"InterpreterBuilder.{method}" for method in (
                "binary_op", "unary_op", "create_fma", "cast_impl", "create_dot", "create_masked_load",
                "create_masked_store", "create_atomic_rmw", "create_atomic_cas",
            )),
        )
    ],
}  # fmt: skip
LISTED = {word for names in NAMES.values() for name in names for word in re.findall(r"\b_\w+", name)}


@pytest.mark.parametrize(("library", "name"), [(library, name) for library in NAMES for name in NAMES[library]])
def test_the_library_still_has_the_name(library, name):
    version, (path, _, word) = pytest.importorskip(library).__version__, name.partition("#")
    try:
        found = pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        pytest.fail(f"{library} {version} no longer has {path}")
    assert not word or word in names_in(found), f"{library} {version}: {path} no longer has {word}"


@functools.cache
def names_in(thing):
    """Of its attributes, variables and functions, and strings that are no more than a name. Comments do not count."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(thing))))
    values = (getattr(node, field, None) for node in nodes for field in ("id", "attr", "name", "arg", "value"))
    return {value for value in values if isinstance(value, str)}


def test_a_name_in_a_comment_or_a_docstring_does_not_count():
    def function(model):
        """It once had _gone."""
        return model._kept  # and _gone

    assert "_kept" in names_in(function) and "_gone" not in names_in(function)


def test_transformers_still_keeps_the_conventions_that_have_no_name():
    from qsdk._compat import transformers as compat

    assert compat.is_conv1d(pytest.importorskip("transformers").pytorch_utils.Conv1D(2, 2))
    assert compat.experts_layout(tiny_moe("mixtral").model.layers[0].mlp.experts)
    model = tiny_llama()
    assert not compat.fill(model, "", config=model.config, state_dict=model.state_dict())["missing_keys"]


def private_names(file):
    """Those that it uses, and those that it defines."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                defined.add(node.attr)
            case ast.Attribute():
                used.add(node.attr)
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                used.add(name)
            case ast.Constant(str(name)) if name in LISTED:
                used.add(name)
            case ast.ImportFrom() if not node.module.startswith("qsdk"):
                used.update(node.module.split("."), (alias.name for alias in node.names))
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                defined.add(node.name)
            case ast.Name(ctx=ast.Store()):
                defined.add(node.id)
    return [{name for name in names if re.match("_[a-zA-Z]", name)} for names in (used, defined)]


def test_the_list_is_whole_and_no_other_file_of_the_core_has_such_a_name():
    files = {file: private_names(file) for file in CORE.rglob("*.py")}
    ours = set().union(*(defined for _, defined in files.values())) - LISTED | {
        "_replace",
        "_asdict",
        "_getframe",
    }  # Python's
    for file, (used, defined) in files.items():
        if file.parent.name == "_compat":
            assert used - ours - LISTED == set(), file
        else:
            assert (used - ours) | (defined & LISTED) == set(), file
    assert len(list(CORE.glob("_compat/[!_]*.py"))) <= 5
