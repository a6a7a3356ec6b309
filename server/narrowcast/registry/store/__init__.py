"""Durable models, shared safely between threads, processes and replicas, in a folder or an S3 bucket."""

from narrowcast.registry.store.bundles import Workspace, bundle_of
from narrowcast.registry.store.layout import check_name, source_id
from narrowcast.registry.store.store import Store

__all__ = ["Store", "Workspace", "bundle_of", "check_name", "source_id"]
