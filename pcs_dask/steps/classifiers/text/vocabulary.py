"""The fixed vocabulary that the user's concepts are compared with, so that a photo of none of them gets no tag.

It has no kinds of rooms: "living room" would take the score of every sofa in one.
"""

RIVAL_GROUPS = {
    "person, people, human": "person, face, hand, baby, crowd",
    "animal, pet, wildlife, mammal": (
        "dog, cat, bird, horse, cow, sheep, goat, pig, deer, bear, elephant, monkey, lion, rabbit, squirrel, fish, "
        "insect, reptile"
    ),
    "vehicle, transport, traffic": "car, bus, truck, train, bicycle, motorcycle, airplane, helicopter, boat, tractor",
    "furniture, indoors, interior": "chair, sofa, table, bed, desk, shelf, bench, lamp, cabinet",
    "food, meal, drink": "fruit, vegetable, cake, pizza, sandwich, plate of food, bottle, cup, wine glass",
    "plant, nature, vegetation": "tree, flower, potted plant, bush, grass",
    "electronics, device, appliance": "television, laptop, phone, camera, keyboard, clock, refrigerator, stove",
    "clothing, clothes, fashion": "shirt, dress, shoe, hat, bag, piece of jewellery",
    "building, architecture, city": "house, tower, church, bridge, window, door, fence, street, shop",
    "landscape, nature, outdoors, scenery": "sky, sea, lake, beach, mountain, forest, field, road, snow, rock",
    "room, indoors, interior": "wall, floor, ceiling, curtain, blanket, pillow",
    "document, text": "book, sign, screenshot, page of text, logo",
    "art, artwork": "painting, drawing, statue, pattern",
    "object": "toy, ball, tool, musical instrument, box, vase, umbrella, machine, wheel",
}
"""Everyday things, under the general terms that cover them."""

RIVALS = [rival for group in RIVAL_GROUPS.values() for rival in group.split(", ")]


def list_covered_rivals(name: str) -> list[str]:
    """Return the rivals that are instances of `name`, if it is a general term such as "animals"."""
    term = name.casefold().removesuffix("s")
    return [
        rival
        for terms, group in RIVAL_GROUPS.items()
        if term in (candidate.removesuffix("s") for candidate in terms.split(", "))
        for rival in group.split(", ")
    ]
