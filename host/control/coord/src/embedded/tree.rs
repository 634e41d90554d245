//! The store's entries, and ZooKeeper's rules for them. This does no I/O and reads no clock.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use sateen_model::store::{Aspect, Conflict, Found, Op, Stat, StoreError, split_path};

use crate::Result;

/// The size limit of a tree, which is held in the master's memory.
const MAX_BYTES: usize = 256 << 20;
/// The overhead that an entry is charged, besides its path and data.
const ENTRY_BYTES: usize = 256;
/// The most children of one entry, so that their names fit one message.
const MAX_CHILDREN: usize = 16_384;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Entry {
    pub(super) stat: Stat,
    /// How many children the entry has ever had. This numbers its sequential children.
    pub(super) next_sequence: u64,
    pub(super) data: Arc<[u8]>,
}

#[derive(Default)]
pub(super) struct Tree {
    pub(super) revision: u64,
    entries: HashMap<String, Entry>,
    // The remaining fields are derived from `entries`.
    children: HashMap<String, BTreeSet<String>>,
    ephemeral: BTreeSet<(u64, String)>,
    bytes: usize,
}

/// The paths that a commit has touched, each with the entry that it held before.
pub(super) type Touched = BTreeMap<String, Option<Entry>>;

impl Tree {
    pub(super) fn new(revision: u64, entries: impl IntoIterator<Item = (String, Entry)>) -> Self {
        let mut tree = Self { revision, ..Self::default() };
        for (path, entry) in [("/".into(), Entry::default())].into_iter().chain(entries) {
            tree.put(&path, Some(entry));
        }
        tree
    }

    pub(super) fn entry(&self, path: &str) -> Option<&Entry> {
        self.entries.get(path)
    }

    pub(super) fn read(&self, path: &str, aspect: Aspect) -> Option<Found> {
        let Entry { stat, data, .. } = self.entry(path)?;
        let (data, children) = match aspect {
            Aspect::Data => (data.to_vec(), Vec::new()),
            Aspect::Children => {
                (Vec::new(), self.children.get(path).into_iter().flatten().cloned().collect())
            }
        };
        Some(Found { stat: *stat, data, children })
    }

    /// Applies `ops`, and returns the created and the touched paths. An error changes nothing.
    pub(super) fn commit(&mut self, session: u64, ops: &[Op]) -> Result<(Vec<String>, Touched)> {
        let (mut created, mut touched, bytes) = (Vec::new(), Touched::new(), self.bytes);
        self.revision += 1;
        let mut apply = |(place, op)| {
            let path = self.apply(session, op, &mut touched);
            created.extend(path.map_err(|conflict| StoreError::Conflict(place, conflict))?);
            Ok(())
        };
        let applied = ops.iter().enumerate().try_for_each(&mut apply);
        if let Err(error) = applied.and_then(|()| self.check_room(bytes, &created)) {
            touched.into_iter().for_each(|(path, entry)| drop(self.put(&path, entry)));
            self.revision -= 1;
            return Err(error);
        }
        Ok((created, touched))
    }

    /// Deletes a session's ephemeral entries.
    pub(super) fn end_session(&mut self, session: u64) -> Touched {
        let own = self.ephemeral.range((session, String::new())..).take_while(|it| it.0 == session);
        let deletes = Vec::from_iter(own.map(|(_, path)| Op::delete(path, None)));
        self.commit(session, &deletes).expect("an ephemeral entry has no children").1
    }

    fn check_room(&self, bytes_before: usize, created: &[String]) -> Result<()> {
        let mut parents = created.iter().filter_map(|path| Some(split_path(path)?.0));
        let full = match parents.find(|parent| self.count_children(parent) > MAX_CHILDREN) {
            Some(parent) => format!("{parent} can have at most {MAX_CHILDREN} children"),
            None if self.bytes > MAX_BYTES.max(bytes_before) => {
                format!("the embedded store can hold at most {} MiB", MAX_BYTES >> 20)
            }
            None => return Ok(()),
        };
        Err(StoreError::Failed(full))
    }

    fn count_children(&self, path: &str) -> usize {
        self.children.get(path).map_or(0, BTreeSet::len)
    }

    fn at_version(&self, path: &str, version: Option<u32>) -> std::result::Result<Entry, Conflict> {
        let entry = self.entry(path).ok_or(Conflict::Missing)?;
        let fits = version.is_none_or(|version| version == entry.stat.version);
        fits.then(|| entry.clone()).ok_or(Conflict::Version)
    }

    /// Applies one operation. Of several conflicts, it reports the one that ZooKeeper would.
    fn apply(
        &mut self,
        session: u64,
        op: &Op,
        touched: &mut Touched,
    ) -> std::result::Result<Option<String>, Conflict> {
        let now = self.revision;
        let parent = || {
            let (path, _) = split_path(op.path()).ok_or(Conflict::Missing)?;
            let mut parent = self.at_version(path, None)?;
            parent.stat.children_changed = now;
            Ok((path, parent))
        };
        let (path, entry, parent) = match op {
            Op::Check { path, version } => return self.at_version(path, *version).map(|_| None),
            Op::Set { path, data, version } => {
                let mut entry = self.at_version(path, *version)?;
                (entry.stat.modified, entry.stat.version) =
                    (now, entry.stat.version.wrapping_add(1));
                (path.clone(), Some(Entry { data: data[..].into(), ..entry }), None)
            }
            Op::Delete { path, version } => {
                self.at_version(path, *version)?;
                if self.count_children(path) > 0 {
                    return Err(Conflict::HasChildren);
                }
                (path.clone(), None, Some(parent()?))
            }
            Op::Create { path, data, how } => {
                let (folder, mut parent) = parent()?;
                let number = how.is_sequential().then(|| format!("{:010}", parent.next_sequence));
                let path = format!("{path}{}", number.unwrap_or_default());
                if self.entries.contains_key(&path) {
                    return Err(Conflict::Exists);
                }
                if parent.stat.session.is_some() {
                    return Err(Conflict::EphemeralParent);
                }
                parent.next_sequence += 1;
                let session = how.is_ephemeral().then_some(session);
                let stat = Stat {
                    created: now,
                    modified: now,
                    children_changed: now,
                    version: 0,
                    session,
                };
                (
                    path,
                    Some(Entry { stat, next_sequence: 0, data: data[..].into() }),
                    Some((folder, parent)),
                )
            }
        };
        let parent = parent.map(|(path, entry)| (path, Some(entry)));
        for (path, entry) in [(path.as_str(), entry)].into_iter().chain(parent) {
            let before = self.put(path, entry);
            touched.entry(path.to_owned()).or_insert(before);
        }
        Ok(matches!(op, Op::Create { .. }).then_some(path))
    }

    /// Sets or removes the entry at `path`, and returns the previous one.
    fn put(&mut self, path: &str, entry: Option<Entry>) -> Option<Entry> {
        let size = |entry: &Entry| ENTRY_BYTES + path.len() + entry.data.len();
        let before = self.entries.remove(path);
        if let Some(before) = &before {
            self.bytes -= size(before);
            before.stat.session.map(|session| self.ephemeral.remove(&(session, path.into())));
        }
        if let Some((parent, name)) = split_path(path) {
            let siblings = self.children.entry(parent.into()).or_default();
            let _ =
                if entry.is_some() { siblings.insert(name.into()) } else { siblings.remove(name) };
            if siblings.is_empty() {
                self.children.remove(parent);
            }
        }
        if let Some(entry) = entry {
            self.bytes += size(&entry);
            self.ephemeral.extend(entry.stat.session.map(|session| (session, path.into())));
            self.entries.insert(path.into(), entry);
        }
        before
    }
}

#[cfg(test)]
mod tests {
    use sateen_model::store::Creation;

    use super::*;

    #[test]
    fn a_full_tree_refuses_growth_alone() {
        let mut tree = Tree::new(0, []);
        let mut grow =
            |data: &[u8]| tree.commit(1, &[Op::create("/n", data, Creation::Sequential)]);
        let large = vec![0; 1 << 20];
        assert_eq!(std::iter::from_fn(|| grow(&large).ok()).count(), 255);
        assert!(grow(&large).unwrap_err().to_string().contains("at most 256 MiB"));
        tree.commit(1, &[Op::delete("/n0000000000", None)]).unwrap();

        let mut tree = Tree::new(0, []);
        let mut grow = || tree.commit(1, &[Op::create("/n", [], Creation::EphemeralSequential)]);
        assert_eq!(std::iter::from_fn(|| grow().ok()).count(), MAX_CHILDREN);
        tree.end_session(1);
        assert_eq!((tree.bytes, tree.children.len()), (ENTRY_BYTES + 1, 0));
    }
}
