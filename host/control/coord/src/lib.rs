//! The coordination store, with two backends behind one trait, and the recipes on top of that.
//!
//! A job has two trees, each with its own credential: one that all its processes share, and one
//! for its masters alone. A [`Client`] belongs to one thread, and needs a `LocalSet`.
//! docs/coordination.md says what each recipe promises.

mod claim;
mod client;
mod discovery;
mod elections;
mod embedded;
mod lease;
mod names;
mod presence;
mod session;
mod state_log;
pub mod trees;
mod zookeeper;

use std::rc::Rc;

use sateen_model::LaunchId;
use sateen_model::store::StoreError;
use sateen_spec::Coordination;
use sateen_wire::Way;

pub use claim::{Claim, Fence};
pub use client::Client;
pub use discovery::Endpoint;
pub use elections::Leader;
pub use embedded::{Attachment, Host};
pub use lease::Seen;
pub use names::RECIPES;
pub use presence::{Presence, RecipeEntry};
pub use session::{Backend, Session};
pub use state_log::StateLog;
pub use zookeeper::Tree;

type Result<T> = std::result::Result<T, StoreError>;

/// Joins the tree that a job's processes share, wherever the job keeps it.
pub fn connect(way: &Way, config: &Coordination, owner: LaunchId) -> std::io::Result<Rc<Client>> {
    let timeout = config.session_timeout;
    Ok(match (&config.zookeeper, way) {
        (Some(_), Way::Ticket(_)) => {
            return Err(std::io::Error::other("a ticket gives no access to a store in ZooKeeper"));
        }
        (Some(ensemble), Way::Folder(dir)) => {
            let tree = Tree::shared(ensemble, dir.name(), &dir.token()?);
            Client::start(tree.backend(timeout), owner)
        }
        (None, _) => Client::start(embedded::remote(way.clone(), timeout), owner),
    })
}
