//! The disk cache of compiled plugins. Their machine code runs unchecked, so nobody but this user
//! may have written it. Any failure of the cache costs only a compilation.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File, Metadata};
use std::hash::{Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags, openat};
use rustix::process::geteuid;
use wasmtime::Engine;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use crate::Plugin;

/// Beyond either limit, the least recently used files are removed.
const MAX_FILES: usize = 256;
const MAX_BYTES: u64 = 1 << 30;

pub(crate) struct Cache {
    folder: PathBuf,
    /// A hash that differs with wasmtime's version and settings, and with the processor.
    engine: u64,
}

fn is_private(metadata: io::Result<Metadata>) -> bool {
    metadata.is_ok_and(|it| it.uid() == geteuid().as_raw() && it.mode() & 0o077 == 0)
}

/// The checksum covers the name too, so that no file can stand in for another.
fn checksum(name: &str, code: &[u8]) -> [u8; 16] {
    (xxh3_128(name.as_bytes()) ^ xxh3_128(code)).to_le_bytes()
}

impl Cache {
    pub(crate) fn new(folder: &Path, engine: &Engine) -> Self {
        let mut hasher = Xxh3Default::new();
        engine.precompile_compatibility_hash().hash(&mut hasher);
        Self { folder: folder.to_owned(), engine: hasher.finish() }
    }

    pub(crate) fn name_of(&self, plugin: &Plugin) -> String {
        format!("{}-{:016x}", plugin.digest().replace(':', "-"), self.engine)
    }

    pub(crate) fn get(&self, name: &str) -> Option<Vec<u8>> {
        // Check open handles, not paths, so that no file can be swapped between check and read.
        let folder = File::open(&self.folder).ok().filter(|it| is_private(it.metadata()))?;
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = File::from(openat(&folder, name, flags, Mode::empty()).ok()?);
        let mut file = Some(file).filter(|it| is_private(it.metadata()))?;
        let (mut sum, mut code) = ([0; 16], Vec::new());
        file.read_exact(&mut sum).and_then(|()| file.read_to_end(&mut code)).ok()?;
        let _ = file.set_modified(SystemTime::now());
        (sum == checksum(name, &code)).then_some(code)
    }

    pub(crate) fn put(&self, name: &str, code: &[u8]) -> io::Result<()> {
        fs::create_dir_all(self.folder.parent().unwrap_or(&self.folder))?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        if !is_private(self.folder.metadata()) {
            return Err(io::Error::other(format!("{} is open to others", self.folder.display())));
        }
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&checksum(name, code)).and_then(|()| file.write_all(code))?;
        file.persist(self.folder.join(name))?;

        let entries = fs::read_dir(&self.folder)?.flatten();
        let mut files = Vec::from_iter(entries.filter_map(|it| Some((it.metadata().ok()?, it))));
        files.sort_by_key(|(metadata, _)| Reverse(metadata.modified().ok()));
        let mut bytes = 0;
        for (place, (metadata, entry)) in files.iter().enumerate() {
            bytes += metadata.len();
            if place >= MAX_FILES || bytes > MAX_BYTES {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod properties {
    use sateen_cases::{check, scratch};

    use super::*;

    #[test]
    fn only_whole_code_under_its_own_name_is_returned() {
        let home = scratch();
        let cache = Cache { folder: home.path().join("compiled"), engine: 0 };
        let [own, other] = ["own", "other"].map(|name| cache.folder.join(name));
        check(300, |case| {
            let code = case.bytes(..200);
            cache.put("own", &code).unwrap();
            fs::copy(&own, &other).unwrap();
            assert_eq!([cache.get("own"), cache.get("other")], [Some(code), None]);
            fs::write(&own, case.damage(&fs::read(&own).unwrap())).unwrap();
            assert_eq!(cache.get("own"), None);
        });
    }
}
