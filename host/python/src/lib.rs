//! `sateen._native`: the Rust client, as Python can call it.
//!
//! It is private to the package, which checks and converts arguments first. Arrays come flat,
//! contiguous and of the right type, and are read and filled where they are.

#![cfg(feature = "wheel")]

mod calls;
mod coordination;
mod edits;
mod events;
mod job;
mod locks;
mod lookups;
mod model;
mod options;
mod outbox;
mod parameters;
mod pieces;
mod places;
mod pooling;
mod scan;
mod store;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::coordination::{Announcement, Candidacy, Fence, Watch};
    #[pymodule_export]
    use crate::edits::{Edits, TrainerState, checksum};
    #[pymodule_export]
    use crate::events::{Events, Message};
    #[pymodule_export]
    use crate::job::Job;
    #[pymodule_export]
    use crate::locks::Lock;
    #[pymodule_export]
    use crate::lookups::{Lookups, pool, unpool};
    #[pymodule_export]
    use crate::model::{Model, Snapshot, StoredIds, distinct};
    #[pymodule_export]
    use crate::parameters::{Dense, Prefetch, Table};
    #[pymodule_export]
    use crate::pieces::Pieces;
    #[pymodule_export]
    use crate::places::{Address, Place};
    #[pymodule_export]
    use crate::scan::{Scan, initial_rows};
    #[pymodule_export]
    use crate::store::Store;

    #[pymodule_export]
    const MAX_IDS: usize = sateen_client::Table::MAX_IDS;
    #[pymodule_export]
    const MAX_VALUES: u64 = sateen_client::Table::MAX_VALUES;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
