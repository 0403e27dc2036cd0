"""What models share that wrap a network of transformers, which also trains and saves them."""

from os import PathLike
from typing import Any, NoReturn

from torchstein.model import Model
from torchstein.models.language.probes import Vocabulary

TOKENS_PER_BATCH = 2048


class Pretrained(Model):
    """A model with a ``network`` and its ``tokenizer``."""

    network: Any
    tokenizer: Any
    #: "masked" or "causal", as the loaders of transformers have it.
    _kind: str

    @classmethod
    def _loaded(cls, name: str | PathLike[str], revision: str) -> tuple[Any, Any]:
        """The network and the tokenizer: from safetensors only, and with none of their code."""
        try:
            import transformers
        except ImportError:
            raise ImportError(
                f"{cls.__name__} needs transformers: pip install transformers"
            ) from None
        safely: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
        network, loaded = getattr(transformers, cls._loader()).from_pretrained(
            name, use_safetensors=True, output_loading_info=True, **safely
        )
        if loaded["missing_keys"]:
            raise ValueError(
                f"{str(name)!r} has no weights for {min(loaded['missing_keys'])}, so it is not "
                f"a trained {cls._kind} language model"
            )
        return network, transformers.AutoTokenizer.from_pretrained(name, **safely)

    @classmethod
    def _loader(cls) -> str:
        return f"AutoModelFor{cls._kind.title()}LM"

    @classmethod
    def _check_head(cls, network: Any) -> None:
        if network.get_output_embeddings() is None:
            raise ValueError(
                f"network is a {type(network).__name__}, which has no head that predicts tokens; "
                f"load it with {cls._loader()}"
            )

    def _texts(self, *, special: bool) -> list[str]:
        """The text of each token. It is empty for those that the tokenizer does not have."""
        known = [[token] for token in range(min(len(self.tokenizer), self.n_states))]
        texts = self.tokenizer.batch_decode(known, skip_special_tokens=not special)
        return texts + [""] * (self.n_states - len(texts))

    def _vocabulary(self) -> Vocabulary:
        embeddings = self.network.get_input_embeddings().weight.detach()[: self.n_states]
        return Vocabulary(self._texts(special=False), embeddings.float())

    @classmethod
    def tabular(cls) -> bool:
        return False

    def has_columns(self) -> bool:
        return False

    @classmethod
    def training_data(cls, x: Any, **options: Any) -> NoReturn:
        raise ValueError(
            f"{cls.__name__} is trained with transformers, not by fit; wrap the result as "
            f"{cls.__name__}(network, tokenizer), and test it on sentences that it has not seen"
        )

    def estimators(self) -> NoReturn:
        self.training_data(None)

    def config(self) -> NoReturn:
        name = type(self).__name__
        raise ValueError(
            f"{name} is saved by transformers: call model.network.save_pretrained(folder) and "
            f"model.tokenizer.save_pretrained(folder), then {name}.from_pretrained(folder)"
        )
