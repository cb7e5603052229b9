"""Loaded by schemathesis, to take the place of its positive_data_acceptance."""

import schemathesis
from schemathesis.specs.openapi.checks import positive_data_acceptance

# A request can fit the schema and still name what this web does not have, or break a rule that
# the schema does not state. Any other refusal of one that fits is a failure.
FAIR_REFUSALS = (
    "APP_JOBS",
    "is not the id of a file",
    "STORAGE_PREFIXES",
    ".key must",
    "save_to",
    "cannot be given with run_at",
    "between the years",
    "do not have the SHA-256",
    "speaks protocol",
    "a reader sees",
    "MAX_FILE_BYTES",
    "this upload's parts are",
    " must have ",
)


@schemathesis.check
def fitting_requests_are_accepted(ctx, response, case):
    if response.status_code < 400 or not any(text in response.text for text in FAIR_REFUSALS):
        positive_data_acceptance(ctx, response, case)
