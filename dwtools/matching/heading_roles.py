"""What a column's heading says of its role, in several languages."""

import re

from dwtools.matching.options import Role
from dwtools.matching.vocabulary import words_of

_OTHER_PEOPLE = (
    "mother|father|parent|spouse|partner|guardian|kin|emergency|doctor|physician|gp|provider|manager|referrer|maiden"
)
_OTHER_THINGS = (
    "birth ?place|(place|city|country|town) of birth|birth (city|town|country)|geburtsort|death\\w*|died|created?|"
    "updated?|modified|changed|regist\\w+ (date|at|on)|registered|sign ?up|joined|hired?|orders?|visits?|admi\\w+|"
    "releas\\w+|launch\\w*|founded|opened|published|built|established|"
    "start\\w*|end|expir\\w+|since|status|type|verified|consent|opt|policy|account|household|family (id|no|number)|"
    "user ?name|login|password|ip|url|web\\w*|file|products?|items?|category|department|notes?|comments?|description"
)
_GOODS = "sku|ean|upc|gtin|isbn|barcode|brand|stock|manufacturer|capacity"
_WIDER_PLACES = "state|province|region|county|country|land|pays|pais"
# The first that is found among a name's words. Those that start with ^ must be all of it.
_HEADINGS: list[tuple[Role, str]] = [
    ("ignore", f"{_OTHER_PEOPLE}|{_OTHER_THINGS}|fax|title|prefix|salutation|lat|latitude|lon|lng|longitude"),
    ("email", r"e ?mail\w*|^mail$|courriel|correo"),
    ("phone", r"\w*phone\w*|tel|telefon\w*|telefoon|mobile?|cell|handy|movil"),
    ("age", r"^(age|alter|edad|leeftijd|yob)$|birth ?year|year ?of ?birth|geburtsjahr|jahrgang"),
    (
        "birth_date",
        r"dob|d o b|birth ?(date|day|dt)|date ?of ?birth|^birth$|born|bday|geburts(datum|tag)|geb ?dat\w*|geboren|"
        r"geboortedatum|(date ?(de )?)naissance|\w*nacimiento|data ?(di |de )?nasci\w+|fodelsedatum|urodzenia",
    ),
    (
        "identifier",
        r"ssn|sin|nino|nhs|bsn|cpf|dni|nif|pesel|mrn|npi|ein|vat ?(id|no|number)|siren|siret|duns|passport|"
        r"soc(ial)? ?sec\w*|drivers|driv\w+ licen[cs]e|(national|tax) ?(id|no|number|insurance)|personnummer",
    ),
    ("postcode", r"zip\w*|post(al)? ?code|postal|plz|postleitzahl|cep|^cap$|^cp$"),
    (
        "city",
        r"city|town|suburb|locality|municipality|stadt|ort|wohnort|ville|ciudad|citta|cidade|(woon)?plaats|miasto",
    ),
    ("ignore", _WIDER_PLACES),
    (
        "address",
        r"addr\w*|adres\w*|street\w*|house ?(no|number)|strasse|hausn\w+|anschrift|rue|calle|direccion|indirizzo|"
        r"endereco|straat|huisnummer|apartment",
    ),
    ("sex", r"sex[eo]?|gender|geschlecht|geslacht|sesso|genero"),
    ("suffix", r"suffix"),
    ("middle_name", r"middle ?(name|initial)?|mname"),
    (
        "given_name",
        r"(first|given|christian|fore) ?(names?|nm)|^(first|given)$|f ?name|vorname|prenom|voornaam|fornamn|imie",
    ),
    (
        "surname",
        r"(last|family|sur) ?(name|nm)|^(last|family)$|l ?name|nachname|familienname|nom de famille|apellidos?|"
        r"cognome|sobrenome|achternaam|efternamn|nazwisko",
    ),
    (
        "company",
        r"(company|firm|firmen|business|organi[sz]ation|org|supplier|vendor) ?name|raison sociale|"
        r"^(company|firma?|organi[sz]ation|employer|societe|empresa|bedrijf)$",
    ),
    ("name", r"^((full|person|patient|customer|client|contact|employee|member|display) ?)?name$|^contact( person)?$"),
    ("name", r"^(nom|nombre|nome|naam|namn)( comple\w+)?$"),
]


def heading_words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)", " ", re.sub(r"^[a-z]{1,2}__", "", name))
    return " ".join(words_of(spaced))


def is_of_goods(name: str) -> bool:
    return bool(re.search(rf"\b({_GOODS})\b", heading_words(name)))


def role_by_heading(name: str) -> Role | None:
    words = heading_words(name)
    return next((role for role, pattern in _HEADINGS if re.search(rf"\b({pattern})\b", words)), None)
