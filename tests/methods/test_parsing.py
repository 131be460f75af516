"""The rules that split a text into a positive and a negative text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stt_lib.methods.intents import extract_details
from stt_lib.methods.parsing import requests_replacement, split_description, split_modification


@pytest.mark.parametrize(
    ("text", "positive", "negative"),
    [
        ("WITHOUT  the dog!", "", "the dog"),
        ("the same with no cars or buses", "", "cars or buses"),
        ("Remove the cup and the spoon from the table", "from the table", "the cup and the spoon"),
        ("without the sofa, the rug and the lamp", "", "the sofa, the rug and the lamp"),
        ("Take the old man away, and add snow", "add snow", "the old man"),
        ("is blue instead of red and has no collar", "is blue", "red and collar"),
        ("remove all but one dog", "only one dog", ""),
        ("Remove everything except the lamp", "only the lamp", ""),
        ("remove the black and white dog", "", "the black and white dog"),
        ("remove two of the bottles", "two of the bottles", ""),
        ("the same room with the sofa removed", "the same room", "the sofa"),
        ("a beach with nobody", "a beach", "people"),
        ("no laces", "", "laces"),
        ("no colour", "", "colour"),
        ("without Pikachu", "", "Pikachu"),
        ("with no Pikachu", "", "Pikachu"),
        ("Swap the cup for a vase", "a vase", "the cup"),
        ("turn the grass into snow", "snow", "the grass"),
        ("a sketch instead of a photo", "a sketch", "a photo"),
        ("change the dog to a black cat", "a black cat", "the dog"),
    ],
)
def test_removed_and_replaced_objects_become_negative_text(text, positive, negative):
    assert split_modification(text) == (positive, negative)


@pytest.mark.parametrize(
    "text",
    [
        "make it red",
        "change the shirt to dark blue",
        "turn this photo into a sketch",
        "a no parking sign",
        "no more than two cats",
        "not only bananas",
        "a piano in the snow, with a note",
        "no",
        "Route No 66",
        "夜の同じ場所",
        "um cachorro no parque",
        "no parque",
        "um gato no sofa",
        "ein Hund in Not am Strand",
        "kuroi neko no shashin",
    ],
)
@pytest.mark.parametrize("split", [split_modification, split_description])
def test_a_text_without_an_english_removal_is_returned_whole(split, text):
    assert split(text) == (text, "")


@pytest.mark.parametrize(
    ("text", "positive", "negative"),
    [
        ("Don't remove the cat", "with the cat", ""),
        ("at night, without losing the mountains", "at night, with the mountains", ""),
        ("do not get rid of the hat, but remove the scarf", "with the hat", "the scarf"),
        ("in snow without taking away the dog", "in snow with the dog", ""),
    ],
)
@pytest.mark.parametrize("split", [split_modification, split_description])
def test_a_negated_removal_keeps_its_object(split, text, positive, negative):
    assert split(text) == (positive, negative)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a cat instead", True),
        ("the same, but horses instead", True),
        ("make it a horse", True),
        ("On a bed instead", False),
        ("the same but in a kitchen instead", False),
        ("riding a bike instead", False),
        ("put it on a sofa instead", False),
        ("a wooden one instead", False),
        ("a cat instead of the rug", False),
    ],
)
def test_only_a_noun_phrase_replaces_the_subject(text, expected):
    assert requests_replacement(text) == expected


@pytest.mark.parametrize(
    ("text", "intent", "details"),
    [
        ("several of them, yellow", "a group of them", ["yellow"]),
        ("several yellow ones", "a group of them", ["several yellow ones"]),
        ("with a little girl riding it", "a child", ["with a little girl riding it"]),
        ("the same but much closer", "a close-up", []),
    ],
)
def test_an_intent_keeps_the_clauses_that_add_to_it(text, intent, details):
    assert extract_details(text, intent) == details


WORDS = "no not without remove take away swap for the a dog red and or , . instead of less gone is 66 with".split()


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(WORDS), max_size=12))
def test_splitting_terminates_and_adds_only_conjunctions(words):
    positive, negative = split_modification(" ".join(words))
    output = f"{positive} {negative}".replace(",", " ").replace(".", " ")
    assert set(output.split()) <= {*words, "and", "with"}
