//! A group's files: gathered once before the job starts, and copied for each container.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use bytesize::ByteSize;
use flate2::read::MultiGzDecoder;
use sateen_machine::{at_path, remove_folder};
use tar::EntryType;

/// The limits on what one item of `files` unpacks to.
const MAX_BYTES: u64 = 16 << 30;
const MAX_ENTRIES: u64 = 500_000;
const MAX_LINK_BYTES: u64 = 4096;
/// The limit on a tar entry's headers, which are read into memory, and compress to almost nothing.
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// Copies a file or a folder into `folder`, or unpacks an archive there. Overwrites nothing.
pub fn stage(source: &Path, folder: &Path) -> io::Result<()> {
    let mut target = Target { root: folder, bytes: MAX_BYTES, entries: MAX_ENTRIES };
    let mut stage = || {
        let source = fs::canonicalize(source).map(|real| (source.file_name(), real));
        let (name, real) = source?;
        let name = name.or(real.file_name()).ok_or_else(|| io::Error::other("it has no name"))?;
        let lower = name.to_string_lossy().to_lowercase();
        let ends =
            |endings: &[&str]| real.is_file() && endings.iter().any(|it| lower.ends_with(it));
        let open = || File::open(&real).map(BufReader::new);
        if ends(&[".tar.gz", ".tgz"]) {
            untar(MultiGzDecoder::new(open()?), &mut target)
        } else if ends(&[".tar"]) {
            untar(open()?, &mut target)
        } else if ends(&[".zip"]) {
            unzip(open()?, &mut target)
        } else if fs::canonicalize(folder)?.starts_with(&real) {
            Err(io::Error::other("it holds the folder that it would be copied to"))
        } else {
            copy(&real, Path::new(name), &mut target)
        }
    };
    stage().map_err(at_path(source))
}

/// Writes an archive from which [`stage`] restores the `names` in `folder`, without the paths that
/// are `left_out`. Fails if the files hold more than `most` bytes.
pub(crate) fn pack(
    folder: &Path,
    names: &[PathBuf],
    left_out: impl Fn(&Path) -> bool,
    most: u64,
    archive: &Path,
) -> io::Result<()> {
    let mut builder = tar::Builder::new(File::create(archive).map_err(at_path(archive))?);
    builder.follow_symlinks(false);
    let (mut open, mut seen, mut bytes) = (names.to_vec(), BTreeSet::new(), 0);
    while let Some(name) = open.pop() {
        let path = folder.join(&name);
        let about = fs::symlink_metadata(&path).map_err(at_path(&path))?;
        if !seen.insert(path.clone()) {
            continue;
        }
        if about.is_dir() {
            let entries = fs::read_dir(&path).map_err(at_path(&path))?.flatten();
            open.extend(
                entries.filter(|it| !left_out(&it.path())).map(|it| name.join(it.file_name())),
            );
        } else if !(about.is_file() || about.is_symlink()) {
            continue;
        }
        bytes += about.len();
        if bytes > most {
            return Err(io::Error::other(format!(
                "{} holds more than {}",
                folder.display(),
                ByteSize(most)
            )));
        }
        if name.file_name().is_some() {
            builder.append_path_with_name(&path, &name).map_err(at_path(&path))?;
        }
    }
    builder.finish().map_err(at_path(archive))
}

/// Replaces whatever an earlier launch left in `own` with a copy of `staged`, which need not exist.
pub(crate) fn copy_afresh(staged: &Path, own: &Path) -> io::Result<()> {
    let copy_all = || {
        remove_folder(own)?;
        fs::create_dir_all(own)?;
        let mut target = Target { root: own, bytes: u64::MAX - 1, entries: u64::MAX };
        if staged.exists() { copy(staged, Path::new(""), &mut target) } else { Ok(()) }
    };
    copy_all().map_err(at_path(own))
}

fn copy(source: &Path, name: &Path, target: &mut Target<'_>) -> io::Result<()> {
    let about = fs::symlink_metadata(source)?;
    if about.is_dir() {
        target.add(name, Entry::<File>::Folder)?;
        for entry in fs::read_dir(source)? {
            let entry = entry?;
            copy(&entry.path(), &name.join(entry.file_name()), target)?;
        }
        Ok(())
    } else if about.is_file() {
        target.add(name, Entry::File(File::open(source)?, about.permissions().mode(), about.len()))
    } else if about.is_symlink() {
        target.add(name, Entry::<File>::Symlink(fs::read_link(source)?))
    } else {
        target.add(name, Entry::<File>::Special)
    }
}

/// A tar archive's reader, and how many more bytes the header that is being read may have.
struct HeaderLimited<'a, R>(R, &'a Cell<Option<u64>>);

impl<R: Read> Read for HeaderLimited<'_, R> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let (read, most) = (self.0.read(to)?, MAX_HEADER_BYTES >> 20);
        let too_long = || {
            io::Error::other(format!("an entry's name and attributes can take at most {most} MiB"))
        };
        let left = self.1.get().map(|left| left.checked_sub(read as u64).ok_or_else(too_long));
        self.1.set(left.transpose()?);
        Ok(read)
    }
}

fn untar(archive: impl Read, target: &mut Target<'_>) -> io::Result<()> {
    let ration = Cell::new(None);
    let mut archive = tar::Archive::new(HeaderLimited(archive, &ration));
    let mut entries = archive.entries()?;
    let mut next = || {
        ration.set(Some(MAX_HEADER_BYTES));
        let entry = entries.next();
        ration.set(None);
        entry
    };
    while let Some(entry) = next().transpose()? {
        let (name, link) =
            (entry.path()?.into_owned(), entry.link_name()?.unwrap_or_default().into_owned());
        let entry = match entry.header().entry_type() {
            EntryType::XGlobalHeader => continue,
            EntryType::Directory => Entry::Folder,
            EntryType::Symlink => Entry::Symlink(link),
            EntryType::Link => Entry::HardLink(link),
            EntryType::Regular | EntryType::GNUSparse => {
                let (mode, bytes) = (entry.header().mode()?, entry.size());
                Entry::File(entry, mode, bytes)
            }
            _ => Entry::Special,
        };
        target.add(&name, entry)?;
    }
    // Reads on to the end, since a checksum comes after the last entry.
    io::copy(&mut archive.into_inner().take(MAX_BYTES), &mut io::sink()).map(drop)
}

fn unzip(archive: BufReader<File>, target: &mut Target<'_>) -> io::Result<()> {
    let mut archive = zip::ZipArchive::new(archive)?;
    for place in 0..archive.len() {
        let file = archive.by_index(place)?;
        let (name, mode) = (PathBuf::from(file.name().replace('\\', "/")), file.unix_mode());
        let entry = if file.is_dir() {
            Entry::Folder
        } else if file.is_symlink() {
            Entry::Symlink(io::read_to_string(file.take(MAX_LINK_BYTES))?.into())
        } else {
            let bytes = file.size();
            Entry::File(file, mode.unwrap_or(0), bytes)
        };
        target.add(&name, entry)?;
    }
    Ok(())
}

enum Entry<R> {
    Folder,
    /// A file's content, its mode, and the size that it claims.
    File(R, u32, u64),
    Symlink(PathBuf),
    HardLink(PathBuf),
    Special,
}

/// A destination folder, outside which nothing can be written, and its remaining quota.
struct Target<'a> {
    root: &'a Path,
    bytes: u64,
    entries: u64,
}

impl Target<'_> {
    /// Returns the path of `name`, and creates its parent folders. A link can point anywhere, so no
    /// path may lead through one.
    fn resolve(&self, name: &Path) -> io::Result<PathBuf> {
        let mut path = self.root.to_owned();
        for part in name.components().filter(|part| *part != Component::CurDir) {
            let Component::Normal(part) = part else {
                return Err(io::Error::other("it leads outside its folder"));
            };
            make_folder(&path)?;
            path.push(part);
        }
        Ok(path)
    }

    fn add(&mut self, name: &Path, entry: Entry<impl Read>) -> io::Result<()> {
        let too_large = || {
            io::Error::other(format!(
                "the limits are {} GiB and {MAX_ENTRIES} entries",
                MAX_BYTES >> 30
            ))
        };
        let add = || {
            self.entries = self.entries.checked_sub(1).ok_or_else(too_large)?;
            let path = self.resolve(name)?;
            match entry {
                Entry::Folder => make_folder(&path),
                Entry::Symlink(to) => symlink(to, path),
                Entry::HardLink(to) => fs::hard_link(self.resolve(&to)?, path),
                Entry::Special => Err(io::Error::other("it is no file, folder or link")),
                Entry::File(.., bytes) if bytes > self.bytes => Err(too_large()),
                Entry::File(content, mode, _) => {
                    let mode = if mode & 0o111 == 0 { 0o644 } else { 0o755 };
                    let mut file =
                        File::options().write(true).create_new(true).mode(mode).open(path)?;
                    let written = io::copy(&mut content.take(self.bytes + 1), &mut file)?;
                    self.bytes = self.bytes.checked_sub(written).ok_or_else(too_large)?;
                    Ok(())
                }
            }
        };
        add().map_err(at_path(name))
    }
}

fn make_folder(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(about) if about.is_dir() => Ok(()),
        Ok(_) => Err(io::Error::other("it leads through a link or a file")),
        Err(_) => fs::create_dir(path),
    }
}

#[cfg(test)]
mod properties;
