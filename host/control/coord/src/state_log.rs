//! A leader's state in the store: records of any total size, replaced all at once or not at all.
//!
//! A commit holds under 1 MB, so each change is written as pages first, and takes effect when the
//! head lists it. The head is written by compare-and-set, and each new leader begins by writing it.

use std::rc::Rc;

use sateen_model::store::{Creation, Op, StoreError};
use sateen_model::{Epoch, Records};
use serde::{Deserialize, Serialize};

use crate::lease::is_known;
use crate::{Client, Fence, Result};

/// The format version of the head, the pages and the records in them.
const FORMAT: u64 = 1;
/// The path of the head entry. The pages are its children.
const HEAD: &str = "/state";
const PAGE_BYTES: usize = 512 << 10;
/// After this many changes, the next is a snapshot of all records, and earlier ones are deleted.
const MAX_CHANGES: usize = 64;

#[derive(Default, Serialize, Deserialize)]
struct Head {
    format: u64,
    epoch: Epoch,
    /// The names of each change's pages, oldest change first.
    changes: Vec<Vec<String>>,
}

impl Head {
    /// A new leader's head, given the JSON of the previous leader's.
    fn after(json: Option<&[u8]>) -> Result<Self> {
        let last = json.map(read_head).transpose()?.unwrap_or_default();
        let epoch = last.epoch.0.checked_add(1).ok_or_else(|| damaged("its epoch is too high"))?;
        Ok(Self { format: FORMAT, epoch: Epoch(epoch), ..last })
    }
}

/// A leader's log. Drop it after any error. A conflict means that the leader was superseded.
pub struct StateLog {
    client: Rc<Client>,
    fence: Fence,
    head: Head,
    version: u32,
    pages: u64,
    records: Records,
}

fn damaged(error: impl ToString) -> StoreError {
    StoreError::Failed(format!("the master's state in the store is damaged: {}", error.to_string()))
}

impl StateLog {
    /// Takes the next epoch, after which no earlier leader can write, and reads the records.
    pub async fn take_over(client: Rc<Client>, fence: Fence) -> Result<Self> {
        let found = client.get(HEAD).await?;
        let head = Head::after(found.as_ref().map(|found| &found.data[..]))?;
        let data = serde_json::to_vec(&head).map_err(damaged)?;
        let (write, version) = match found.map(|found| found.stat.version) {
            Some(version) => (Op::set(HEAD, data, Some(version)), version + 1),
            None => (Op::create(HEAD, data, Creation::Persistent), 0),
        };
        let mut log = Self { client, fence, head, version, pages: 0, records: Records::default() };
        log.write(vec![write]).await?;
        for pages in &log.head.changes {
            let mut json = Vec::new();
            for page in pages {
                let found = log.client.get(&format!("{HEAD}/{page}")).await?;
                json.extend(found.ok_or_else(|| damaged(format!("page {page} is missing")))?.data);
            }
            log.records.change(&json).map_err(damaged)?;
        }
        Ok(log)
    }

    /// This leader's epoch, which is 1 for the first leader.
    pub fn epoch(&self) -> Epoch {
        self.head.epoch
    }

    pub fn fence(&self) -> &Fence {
        &self.fence
    }

    pub fn records(&self) -> &Records {
        &self.records
    }

    pub fn holds(&self, records: &Records) -> bool {
        records.since(&self.records).is_empty()
    }

    /// Stores `records`. Even if nothing has changed, success shows that this leader still leads.
    pub async fn replace(&mut self, records: Records) -> Result<()> {
        if self.holds(&records) {
            while !is_known_to_pass(self.client.commit(&[self.fence.check()]).await)? {}
            return Ok(());
        }
        let afresh = self.head.changes.len() >= MAX_CHANGES;
        let json = match afresh {
            true => serde_json::to_vec(&records),
            false => serde_json::to_vec(&records.since(&self.records)),
        };
        let (mut names, mut ops) = (Vec::new(), Vec::new());
        for page in json.map_err(damaged)?.chunks(PAGE_BYTES) {
            // The last page is committed with the head, so most changes take one commit.
            if !ops.is_empty() {
                self.write(std::mem::take(&mut ops)).await?;
            }
            self.pages += 1;
            let name = format!("{}-{}", self.head.epoch, self.pages);
            ops.push(Op::create(format!("{HEAD}/{name}"), page, Creation::Persistent));
            names.push(name);
        }
        if afresh {
            self.head.changes.clear();
        }
        self.head.changes.push(names);
        ops.push(Op::set(
            HEAD,
            serde_json::to_vec(&self.head).map_err(damaged)?,
            Some(self.version),
        ));
        self.write(ops).await?;
        // ZooKeeper's versions have 31 bits, which last for years of changes.
        (self.version, self.records) = (self.version + 1, records);
        if afresh { self.delete_unlisted().await } else { Ok(()) }
    }

    /// Commits `ops` exactly once. After a lost answer, it checks for the last operation's data.
    async fn write(&self, mut ops: Vec<Op>) -> Result<()> {
        ops.insert(0, self.fence.check());
        while !is_known_to_pass(self.client.commit(&ops).await)? {
            if let Some(Op::Create { path, data, .. } | Op::Set { path, data, .. }) = ops.last()
                && self.client.get(path).await?.is_some_and(|found| found.data == *data)
            {
                // A successor may have written the very same head, but then this fence fails.
                while !is_known_to_pass(self.client.commit(&ops[..1]).await)? {}
                break;
            }
        }
        Ok(())
    }

    async fn delete_unlisted(&self) -> Result<()> {
        let mut pages = self.client.children(HEAD).await?;
        pages.retain(|page| !self.head.changes.iter().any(|listed| listed.contains(page)));
        for pages in pages.chunks(MAX_CHANGES * 3 / 2) {
            let deletes = pages.iter().map(|page| Op::delete(format!("{HEAD}/{page}"), None));
            let ops = Vec::from_iter([self.fence.check()].into_iter().chain(deletes));
            // Any pages that this misses are deleted the next time.
            is_known(self.client.commit(&ops).await)?;
        }
        Ok(())
    }
}

/// As [`is_known`], except that a conflict is an error.
fn is_known_to_pass(outcome: Result<Vec<String>>) -> Result<bool> {
    if let Err(conflict @ StoreError::Conflict(..)) = outcome {
        Err(conflict)
    } else {
        is_known(outcome)
    }
}

fn read_head(json: &[u8]) -> Result<Head> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u64,
    }
    match serde_json::from_slice(json).map_err(damaged)? {
        Versioned { format: FORMAT } => serde_json::from_slice(json).map_err(damaged),
        Versioned { format } => Err(StoreError::Failed(format!(
            "the master's state in the store has format {format}, which needs a newer Sateen"
        ))),
    }
}

#[cfg(test)]
mod properties;
