//! A job's staging folder: its secrets, its groups' files, and each container's copy of them.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use sateen_cluster::remove_folder;
use sateen_model::ContainerId;
use sateen_spec::{JobDir, JobFile, Problems, SecretSource, Secrets};

pub(crate) const GROUPS: &str = "groups";

/// Where a container's files are staged, and where its own copy goes.
pub(crate) fn folders(dir: &JobDir, id: &ContainerId) -> (PathBuf, PathBuf) {
    let own = dir.staging().join("containers").join(&id.group).join(id.instance.to_string());
    (dir.staging().join(GROUPS).join(&id.group), own)
}

/// Fills `staging` with the groups' files as they are now, so that every launch gets the same.
pub(crate) fn gather_files(file: &JobFile, staging: &Path) -> Result<(), Problems> {
    for group in &file.job.groups {
        let folder = staging.join(GROUPS).join(&group.name);
        let stage = |source: &PathBuf| {
            fs::create_dir_all(&folder).and_then(|()| sateen_cluster::stage(source, &folder))
        };
        let problem = |error| {
            file.problem(&["groups", &group.name, "files"], format!("cannot place {error}"))
        };
        group.files.iter().try_for_each(stage).map_err(problem)?;
    }
    Ok(())
}

/// The first value of each secret.
pub(crate) fn read_secrets(file: &JobFile) -> Result<Vec<(String, Vec<u8>)>, Problems> {
    let (names, mut secrets) = (Vec::from_iter(file.job.secrets.keys().cloned()), Vec::new());
    for (name, source) in &file.job.secrets {
        let value = match source {
            SecretSource::Env(variable) => env::var_os(variable)
                .map(OsStringExt::into_vec)
                .ok_or_else(|| format!("`{variable}` is not set")),
            SecretSource::File(path) => Secrets::read_file(path).map_err(|error| error.to_string()),
        };
        let value = value.map_err(|why| format!("secret `{name}` has no value: {why}"));
        let checked = value.and_then(|value| Secrets::check(name, &value, &names).map(|()| value));
        secrets.push((name.clone(), checked.map_err(|why| file.problem(&["secrets", name], why))?));
    }
    Ok(secrets)
}

pub(crate) fn remove(dir: &JobDir) -> io::Result<()> {
    // The secrets go first, in case a container has left something that cannot be removed.
    let secrets = dir.secrets();
    let _ = (fs::remove_dir_all(secrets.folder()), fs::remove_file(secrets.hidden_file()));
    remove_folder(&dir.staging()).and(remove_folder(&dir.renamed_checkpoint()))
}
