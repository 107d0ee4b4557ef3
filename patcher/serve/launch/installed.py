"""Fit the knobs to the installed vLLM, which may not be patched."""

from patcher.errors import UserError
from patcher.serve.knobs.settings import Settings
from patcher.serve.knobs.table import LONG_THRESHOLD


def fit_to_install(settings: Settings) -> bool:
    """Whether vLLM takes the patch's flags. If not, drop them, or refuse the user's own."""
    # Imported late, so that a bad value is reported without waiting for these.
    from patcher.rewrite.install import find_install
    from patcher.rewrite.status import inspect

    try:
        install = find_install()
    except UserError:
        # The `vllm` on PATH may belong to another interpreter. It will judge the flags.
        return True
    if (status := inspect(install)).patched:
        _refuse_what_is_left_out(settings, status.left_out, install.version)
        return True
    problem = f"vLLM {install.version} in {install.package} is not patched, or not fully"
    patch_only = [setting for setting in settings.by_knob.values() if setting.knob.patch_only]
    own = [s for s in patch_only if s.explicit and s.knob.policy and s.value != s.knob.off]
    if own:
        raise UserError(
            f"the {settings.policy} policy needs the patch, but {problem}; run "
            f"`vllm-prefill patch`, or do without {', '.join(map(str, own))}"
        )
    if features := [s for s in patch_only if s.value and not s.knob.policy]:
        raise UserError(
            f"{features[0]} needs the patch, but {problem}; run `vllm-prefill patch`, or unset it"
        )
    if settings.policy != "stock":
        settings.warnings.append(
            f"the profile's {settings.policy} policy falls back to stock: {problem}; "
            "run `vllm-prefill patch`"
        )
        # Under stock it would cap every chunk.
        if (threshold := settings.get(LONG_THRESHOLD)) and not threshold.explicit:
            patch_only.append(threshold)
    for setting in patch_only:
        settings.drop(setting, "an unpatched vLLM")
    return False


def _refuse_what_is_left_out(settings: Settings, left_out: dict[str, str], version: str) -> None:
    for setting in settings.by_knob.values():
        if setting.value and (feature := setting.knob.needs) in left_out:
            raise UserError(
                f"{setting} needs the patch's {feature} feature, which does not fit vLLM {version} "
                "and was left out; unset it, or use a tested release. "
                "`vllm-prefill patch --check` gives the reason"
            )
