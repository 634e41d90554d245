//! Replaces files atomically, so that no reader or crash sees part of one, and removes folders.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// The folder that `path` is in, also for a bare name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Replaces `path` with a private temporary file that `fill` writes, synced before the rename. This
/// blocks on two syncs, so a thread that answers calls must leave it to another thread.
pub fn replace_with(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(folder_of(path))?;
    fill(file.as_file_mut())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    match File::open(folder_of(path)).and_then(|folder| folder.sync_all()) {
        // Some file systems cannot sync a folder, and some folders can only be written to.
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::InvalidInput | ErrorKind::Unsupported | ErrorKind::PermissionDenied
            ) =>
        {
            Ok(())
        }
        synced => synced,
    }
}

/// Adds the path to an I/O error's message.
pub fn at_path(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Replaces a file so that readers see the old content or the new, never a part, even after a
/// crash. Only the owner can read the file. The call blocks until the disk has it.
pub fn write_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_with(path, |file| file.write_all(content)).map_err(at_path(path))
}

/// Removes a folder, which need not exist, even if a container has made parts of it read-only.
pub fn remove_folder(folder: &Path) -> io::Result<()> {
    let removed = fs::remove_dir_all(folder).or_else(|error| match error.kind() {
        io::ErrorKind::NotFound => Ok(()),
        _ => make_writable(folder).and_then(|()| fs::remove_dir_all(folder)),
    });
    removed.map_err(at_path(folder))
}

fn make_writable(folder: &Path) -> io::Result<()> {
    let mut pending = vec![folder.to_owned()];
    while let Some(path) = pending.pop() {
        if fs::symlink_metadata(&path)?.is_dir() {
            fs::set_permissions(&path, fs::Permissions::from_mode(0o700))?;
            pending.extend(fs::read_dir(path)?.flatten().map(|entry| entry.path()));
        }
    }
    Ok(())
}
