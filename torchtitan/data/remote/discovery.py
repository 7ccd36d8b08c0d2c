"""The files of a job's remote sources. One rank lists them, and the other ranks and later resumes use its lists."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torchtitan import progress
from torchtitan.config.schema import Config
from torchtitan.data.remote.listing import Listing, with_credentials_of
from torchtitan.data.remote.migrate import in_old_order, is_old_listing, with_late_files
from torchtitan.data.spec import KEY_SEPARATOR, SourceSpec
from torchtitan.redaction import has_query, public_values, query_may_select

if TYPE_CHECKING:
    from torchtitan.runtime.world import World

Listings = dict[str, Any]  # plain JSON, by `SourceSpec.address`


def still_valid(config: Config, saved: Listings) -> Listings:
    """Returns the saved listings that still hold. If the job accepts a changed dataset, URLs are listed again."""
    if "dataset" in config.checkpoint.accept_changes:
        lists = {address: listing for address, listing in saved.items() if "files" in listing}
        return {address: each if each.get("commit") else _to_list_again(each) for address, each in lists.items()}
    return saved


def _to_list_again(listing: dict[str, Any]) -> dict[str, Any]:
    """Returns a stand-in that still says whether the first bytes count, so that unchanged files keep their identity."""
    return {"had_queries": True, "excerpt": listing.get("excerpt", "")}


def as_stored(listings: Listings) -> Listings:
    """Returns the listings without secrets, for a checkpoint."""
    return {address: with_credentials_of(listing, "") for address, listing in listings.items()}


def listings_of(specs: Iterable[SourceSpec], saved: Listings) -> Listings:
    specs = list(specs)
    specs += [other for spec in specs for other in spec.held_out_sets if spec.may_share_remote_files(other)]
    remote = {spec.address: spec for spec in specs if spec.is_remote}
    return {address: listing_for(spec, saved) for address, spec in remote.items()}


def listed_once(specs: Iterable[SourceSpec], saved: Listings, world: "World") -> Listings:
    with progress.task("listing the data"), world.raise_on_all_ranks():
        listings = listings_of(specs, saved) if world.rank == 0 else {}
    return world.broadcast(listings)


def listing_for(spec: SourceSpec, saved: Listings) -> dict[str, Any]:
    """Returns the listing in a checkpoint's `saved`, with the job's user and password, or else a new one.

    A new query may be a new signature, or may choose other data. Only the server can tell, so it is asked again.
    """
    spec.check_secret()
    path = spec.path or ""
    if not (earlier := saved.get(spec.address) or _under_another_secret(spec, saved)):
        return list_files(spec).model_dump(mode="json")
    earlier = with_credentials_of(earlier, path)
    if has_query(path) or earlier.get("had_queries"):
        listing = list_files(spec, excerpt=bool(earlier.get("excerpt"))).model_dump(mode="json")
        return in_old_order(listing) if is_old_listing(earlier) else listing
    return with_late_files(spec, earlier, lambda: list_files(spec, commit=earlier.get("commit")))


def _under_another_secret(spec: SourceSpec, saved: Listings) -> dict[str, Any] | None:
    """Finds the listing of a source that has moved to another key, or was saved with another form of its secret."""
    alike = [
        each for key, each in saved.items() if public_values(key.partition(KEY_SEPARATOR)[0]) == spec.public_address
    ]
    if len(alike) > 1:
        return _to_list_again(alike[0])
    return alike[0] if alike else None


def list_files(spec: SourceSpec, excerpt: bool | None = None, commit: str | None = None) -> Listing:
    """Lists a source's files. With `excerpt`, or by default if a query may choose the data, its first bytes count too.

    `commit` replaces the revision of an `hf://` URL.
    The libraries take a second to import, which a rank that lists nothing is spared.
    """
    from torchtitan.data.remote.urls import list_urls, numbered

    spec.check()
    spec.check_secret()
    excerpt = query_may_select(spec.path or "") if excerpt is None else excerpt
    patterns = [] if spec.hub_name else numbered(spec.path or "")
    if patterns and not patterns[0].startswith("hf://"):
        return list_urls(spec, patterns, excerpt)

    from torchtitan.data.remote.hub import list_dataset, list_hub_url

    if name := spec.hub_name:
        return list_dataset(spec, name)
    return list_hub_url(spec, patterns, commit) or list_urls(spec, patterns, excerpt)
