"""Write the default encoder's embeddings of the built-in word lists to the text bank. Run it after changing a list.

Usage: python tools/embed_banks.py
"""

from stt_lib import Models, configure
from stt_lib.inference import text_bank
from stt_lib.methods import intents, subjects
from stt_lib.methods.words import load_words

TEXTS = sorted(
    {*intents.EXAMPLES, *intents.CAPTIONS, *subjects.CAPTIONS, *load_words("subjects"), *load_words("styles")}
)

if __name__ == "__main__":
    features = Models(configure(precision="int8")).features
    text_bank.write_bank(features.encoder.get_identity(), TEXTS, features.embed_texts(TEXTS))
