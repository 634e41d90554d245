//! The embedded store's file.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use sateen_model::store::Stat;

use super::tree::{Entry, Tree};

const FORMAT: u64 = 1;
/// The cache is small: the tree is in memory already, so the file is only written to.
const CACHE_BYTES: usize = 1 << 20;

/// The table with the keys `format` and `revision`.
const NUMBERS: TableDefinition<&str, u64> = TableDefinition::new("numbers");
const SESSIONS: TableDefinition<u64, ()> = TableDefinition::new("sessions");
const ENTRIES: TableDefinition<&str, Row<'_>> = TableDefinition::new("entries");

/// Created, modified, children changed, version, session, births and data.
type Row<'a> = (u64, u64, u64, u32, Option<u64>, u64, &'a [u8]);

/// The changes since the last write. `None` marks a deleted entry, and `false` an ended session.
#[derive(Default)]
pub(super) struct Changes {
    pub(super) revision: u64,
    pub(super) entries: BTreeMap<String, Option<Entry>>,
    pub(super) sessions: BTreeMap<u64, bool>,
}

pub(super) struct Disk {
    database: Database,
    path: PathBuf,
}

fn explain(path: &Path, error: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{}: {error}", path.display()))
}

impl Disk {
    pub(super) fn create(path: &Path) -> io::Result<()> {
        let database = Database::create(path).map_err(|error| explain(path, error))?;
        Self { database, path: path.to_owned() }.write(&Changes::default())
    }

    /// Opens and locks the file, and returns the tree and the sessions that it holds.
    pub(super) fn open(path: &Path) -> io::Result<(Self, Tree, BTreeSet<u64>)> {
        let load = || -> Result<_, Box<dyn std::error::Error>> {
            let database = Database::builder().set_cache_size(CACHE_BYTES).open(path)?;
            let tables = database.begin_read()?;
            let (numbers, mut entries) = (tables.open_table(NUMBERS)?, Vec::new());
            let number = |name| numbers.get(name).map(|found| found.map(|it| it.value()));
            if let Some(format) = number("format")?.filter(|&format| format != FORMAT) {
                return Err(format!("format {format} needs a newer Sateen").into());
            }
            for row in tables.open_table(ENTRIES)?.iter()? {
                let (path, row) = row?;
                let (created, modified, children_changed, version, session, next_sequence, data) =
                    row.value();
                let stat = Stat { created, modified, children_changed, version, session };
                entries.push((
                    path.value().to_owned(),
                    Entry { stat, next_sequence, data: data.into() },
                ));
            }
            let sessions = tables.open_table(SESSIONS)?;
            let sessions = sessions.iter()?.map(|row| row.map(|(id, _)| id.value()));
            let sessions = sessions.collect::<Result<_, _>>()?;
            let tree = Tree::new(number("revision")?.unwrap_or(0), entries);
            Ok((Self { database, path: path.to_owned() }, tree, sessions))
        };
        load().map_err(|error| explain(path, error))
    }

    /// Returns once the changes would survive a crash of the machine.
    pub(super) fn write(&self, changes: &Changes) -> io::Result<()> {
        let write = || -> Result<(), redb::Error> {
            let tables = self.database.begin_write()?;
            {
                let mut numbers = tables.open_table(NUMBERS)?;
                numbers.insert("format", FORMAT)?;
                numbers.insert("revision", changes.revision)?;
                let mut sessions = tables.open_table(SESSIONS)?;
                for (id, &lives) in &changes.sessions {
                    drop(if lives { sessions.insert(id, ())? } else { sessions.remove(id)? });
                }
                let mut entries = tables.open_table(ENTRIES)?;
                for (path, entry) in &changes.entries {
                    drop(match entry {
                        Some(Entry { stat, next_sequence, data }) => {
                            let Stat { created, modified, children_changed, version, session } =
                                *stat;
                            let row = (
                                created,
                                modified,
                                children_changed,
                                version,
                                session,
                                *next_sequence,
                                &data[..],
                            );
                            entries.insert(path.as_str(), row)?
                        }
                        None => entries.remove(path.as_str())?,
                    });
                }
            }
            Ok(tables.commit()?)
        };
        write().map_err(|error| explain(&self.path, error))
    }
}
