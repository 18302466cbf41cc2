"""Extraction tasks as people write them: a pydantic model with descriptions, a short instruction, and a text.

No instruction or text names the keys. The records are invented, and model-written and model-labelled.
"""

from typing import Literal

from pydantic import BaseModel, Field


class Contact(BaseModel):
    name: str = Field(description="The person's full name")
    age: int | None = Field(None, description="Age in years, null if not stated")
    email: str | None = Field(None, description="E-mail address, null if not stated")
    city: str | None = Field(None, description="Where they live, null if not stated")


class Invoice(BaseModel):
    """A bill from a supplier."""

    ref: int = Field(description="The invoice's number")
    party: str = Field(description="The company that sent the invoice")
    amount: float = Field(description="The total to pay")
    currency: Literal["EUR", "USD", "GBP"]
    terms: int | None = Field(None, description="Days allowed for payment, null if not stated")


class Flight(BaseModel):
    code: str = Field(description="The flight number")
    src: str = Field(description="The city that the flight leaves from")
    dst: str = Field(description="The city that the flight goes to")
    gate: int | None = Field(None, description="The gate's number, or null when the text gives none")


class Book(BaseModel):
    year: int | None = Field(None, description="Year of publication, if given")
    length: int | None = Field(None, description="Number of pages, if given")
    title: str = Field(description="The book's title")
    by: str = Field(description="The author's name")


class Review(BaseModel):
    product: str = Field(description="The kind of product, in one lowercase word")
    sentiment: Literal["positive", "negative"] = Field(description="How the customer feels")
    stars: int | None = Field(None, description="The rating out of 5. Null if there is no rating.")
    price: float | None = Field(None, description="The price paid. Null if there is no price.")


class Pet(BaseModel):
    name: str = Field(description="What the animal is called")
    species: Literal["cat", "dog", "rabbit"]
    weight_kg: float | None = Field(None, description="Weight in kilograms, null if unknown")
    owner: str | None = Field(None, description="The owner's name, null if unknown")


class Place(BaseModel):
    city: str
    room: int | None = Field(None, description="The room's number, null if not mentioned")


class Meeting(BaseModel):
    people: list[str] = Field(description="First names of those who attend")
    day: Literal["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
    place: Place


class Incident(BaseModel):
    host: str = Field(description="The machine's name")
    port: int | None = Field(None, description="The network port, null if none is given")
    assignee: str | None = Field(None, description="Who is working on it, null if nobody is named")
    resolved: bool = Field(description="True if the problem has been fixed")


# For each model: the instruction, and each text with its right answer.
TASKS = {
    "Extract the contact.": {
        "Kenji Sato called yesterday.": Contact(name="Kenji Sato"),
        "Maria Lopez, 34, lives in Madrid.": Contact(name="Maria Lopez", age=34, city="Madrid"),
        "Write to Priya Nair at priya@example.org.": Contact(name="Priya Nair", email="priya@example.org"),
        "From Lyon, where he lives, Paul Garnier (61) answers at pg@example.com.": Contact(
            name="Paul Garnier", age=61, email="pg@example.com", city="Lyon"
        ),
    },
    "Read this note from accounting.": {
        "Invoice 5821 from Norwood Paper comes to 219.50 euros.": Invoice(
            ref=5821, party="Norwood Paper", amount=219.5, currency="EUR"
        ),
        "Helix Labs billed us $1200 under invoice 77, payable within 30 days.": Invoice(
            ref=77, party="Helix Labs", amount=1200, currency="USD", terms=30
        ),
        "We owe 86.40 pounds to Tern Couriers for invoice 3094.": Invoice(
            ref=3094, party="Tern Couriers", amount=86.4, currency="GBP"
        ),
        "Pay within 14 days: 450 euros, invoice 612, Alder Glass.": Invoice(
            ref=612, party="Alder Glass", amount=450, currency="EUR", terms=14
        ),
    },
    "You turn announcements into data.": {
        "Flight QX410 leaves Oslo for Lisbon from gate 12.": Flight(code="QX410", src="Oslo", dst="Lisbon", gate=12),
        "Passengers to Nairobi on KT88 from Dubai, please wait.": Flight(code="KT88", src="Dubai", dst="Nairobi"),
        "Gate 4 is now open for ZB215, Dublin to Prague.": Flight(code="ZB215", src="Dublin", dst="Prague", gate=4),
        "LM903 from Lima to Quito is delayed.": Flight(code="LM903", src="Lima", dst="Quito"),
    },
    "Catalogue this.": {
        "The novel Salt Roads by Ines Okafor came out in 1998 and has 412 pages.": Book(
            title="Salt Roads", by="Ines Okafor", year=1998, length=412
        ),
        "Tomas Berg wrote Winter Harbour.": Book(title="Winter Harbour", by="Tomas Berg"),
        "In 2011 Amara Diallo published Red Clay.": Book(title="Red Clay", by="Amara Diallo", year=2011),
        "Quiet Engines, 230 pages, is the first book by Li Wen.": Book(title="Quiet Engines", by="Li Wen", length=230),
    },
    "Analyse the customer's review.": {
        "Great kettle, boils in a minute. 5 stars!": Review(product="kettle", sentiment="positive", stars=5),
        "I paid 39.99 for this toaster and it broke in a week.": Review(
            product="toaster", sentiment="negative", price=39.99
        ),
        "I love this lamp.": Review(product="lamp", sentiment="positive"),
        "1 star. The blender leaks, and it cost me 60 dollars.": Review(
            product="blender", sentiment="negative", stars=1, price=60
        ),
    },
    "You keep the records of a veterinary clinic.": {
        "Biscuit is a beagle who weighs 11.5 kg.": Pet(name="Biscuit", species="dog", weight_kg=11.5),
        "Lena Fischer brought in her cat Miso.": Pet(name="Miso", species="cat", owner="Lena Fischer"),
        "A stray rabbit came in today. We call her Clover.": Pet(name="Clover", species="rabbit"),
        "Omar Haddad's dog Rex is up to 30 kg.": Pet(name="Rex", species="dog", weight_kg=30, owner="Omar Haddad"),
    },
    "Extract the event.": {
        "Alice and Bob meet in Leeds on Friday.": Meeting(
            people=["Alice", "Bob"], day="Friday", place=Place(city="Leeds")
        ),
        "On Monday, Zoë sees Raj in room 207 of our Geneva office.": Meeting(
            people=["Zoë", "Raj"], day="Monday", place=Place(city="Geneva", room=207)
        ),
        "Thursday's workshop in Osaka is for Mei, Tom and Ana.": Meeting(
            people=["Mei", "Tom", "Ana"], day="Thursday", place=Place(city="Osaka")
        ),
        "Room 3, Porto, Tuesday: Ivan with Sara.": Meeting(
            people=["Ivan", "Sara"], day="Tuesday", place=Place(city="Porto", room=3)
        ),
    },
    "File this report.": {
        "db-3 refuses connections on 5433. Noor is still looking into it.": Incident(
            host="db-3", port=5433, assignee="Noor", resolved=False
        ),
        "The disk of web-1 was full, and has been cleared. All is well again.": Incident(host="web-1", resolved=True),
        "cache-7 is down, and still is.": Incident(host="cache-7", resolved=False),
        "Felix fixed the certificate on 443 of mail-2.": Incident(
            host="mail-2", port=443, assignee="Felix", resolved=True
        ),
    },
}
