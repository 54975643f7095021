"""Helpers that the index tests share."""

from tests.streets import render_view, save_image


def get_field_values(index, key="path"):
    return sorted(record.get(key, "") for record in index.store.iter_records())


def write_people(directory):
    return [
        save_image(directory / f"p{person_index}/{step}.png", render_view(person_index, step))
        for person_index in range(3)
        for step in range(2)
    ]
