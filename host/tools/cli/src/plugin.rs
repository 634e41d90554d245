//! `sateen plugin`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::Subcommand;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use sateen_job_folder::Home;
use sateen_kit::Check;
use sateen_machine::own_binary;
use sateen_model::{Error, Role, SlotShape, Swap};
use sateen_sandbox::{ConfigureError, Declared, Loaded, Plugin, Sandbox};
use tempfile::TempDir;

use crate::live::Params;
use crate::output::{self, note, say, table};
use crate::{Result, process};

#[derive(Subcommand)]
pub(crate) enum PluginCommand {
    /// Start a project with a working plugin
    New {
        #[arg(value_parser = kind())]
        kind: Role,
        dir: PathBuf,
        /// Write it in Python, and not in Rust
        #[arg(long)]
        python: bool,
    },
    /// Compile a project or a .py file, and print the path of its component
    Build {
        #[arg(default_value = ".", value_name = "DIR|FILE")]
        dir: PathBuf,
    },
    /// Check a .py file, a component or a bundled plugin, with no job
    Test {
        file: String,
        #[command(flatten)]
        params: Params,
        /// Nodes and containers for a policy or a handler
        #[arg(long, value_name = "FILE")]
        scenario: Option<PathBuf>,
    },
    /// Show the kind, digest, parameters and slots of a plugin
    Inspect { file: String },
    /// List the bundled plugins
    List,
}

fn kind() -> impl TypedValueParser<Value = Role> {
    PossibleValuesParser::new(Role::ALL.map(Role::name))
        .try_map(|name| Role::ALL.into_iter().find(|role| role.name() == name).ok_or("no kind"))
}

pub(crate) fn dispatch(command: PluginCommand) -> Result {
    match command {
        PluginCommand::New { kind, dir, python: true } => {
            let path = sateen_kit::create_in_python(kind, &dir)?;
            say(format_args!("Wrote the {kind} {0}. Next: sateen plugin test {0}", path.display()))
        }
        PluginCommand::New { kind, dir, python: false } => {
            let name = sateen_kit::create(kind, &dir)?;
            say(format_args!(
                "Wrote the {kind} `{name}` to {0}. Next: sateen plugin build {0}",
                dir.display()
            ))
        }
        PluginCommand::Build { dir } => {
            let path = sateen_kit::build(&dir)?;
            let is_rust = dir.join("Cargo.toml").exists();
            let hint =
                if is_rust { "; does it call one of the SDK's `export_` macros?" } else { "" };
            let (plugin, loaded) = load(&path.to_string_lossy())
                .map_err(|error| Error::failed(format!("{error}{hint}")))?;
            note(format_args!(
                "built {} of {}",
                loaded.role().described(),
                output::bytes(plugin.bytes().len() as u64)
            ));
            say(path.display())
        }
        PluginCommand::Test { file, params, scenario } => test(&file, &params, scenario.as_deref()),
        PluginCommand::Inspect { file } => inspect(&file),
        PluginCommand::List => {
            let rows = |role: Role| {
                Plugin::bundled_names(role).map(move |it| [it.into(), role.to_string()])
            };
            say(table(["PLUGIN", "KIND"], Role::ALL.into_iter().flat_map(rows)))
        }
    }
}

/// If a swap's plugin is in Python, compiles it and points the swap to the result, which lasts as
/// long as the returned folder. One that `is_traced` has its graph on standard input.
pub(crate) fn compile_for(job: &str, swap: &mut Swap, is_traced: bool) -> Result<Option<TempDir>> {
    let component = match Plugin::python_file(&swap.plugin) {
        None => return Ok(None),
        Some(_) if is_traced => {
            sateen_kit::compile_graph(io::read_to_string(io::stdin())?.as_bytes())
        }
        Some(_) => sateen_kit::find(&swap.plugin, Path::new(""), &[]).map(|it| it.bytes().into()),
    };
    // A master on another node can read the job's folder, and the next run clears it.
    let folder = tempfile::tempdir_in(Home::from_env()?.dir_for(job).run())?;
    swap.plugin = swap.plugin.rsplit('/').next().unwrap_or_default().into();
    swap.folder = folder.path().into();
    fs::write(swap.folder.join(&swap.plugin), component.map_err(Error::BadInput)?)?;
    Ok(Some(folder))
}

fn load(name: &str) -> Result<(Plugin, Loaded)> {
    let plugin = sateen_kit::find(name, Path::new(""), &Role::ALL).map_err(Error::BadInput)?;
    let sandbox = Sandbox::new(own_binary()?)?.with_cache(&Home::from_env()?.cache());
    let loaded = sandbox.load_any(&plugin, &Role::ALL).map_err(Error::bad_input)?;
    Ok((plugin, loaded))
}

fn test(name: &str, params: &Params, scenario: Option<&Path>) -> Result {
    let _levels = process::start_logging();
    let (_, loaded) = load(name)?;
    let params = loaded.signature().read(&params.typed).map_err(Error::bad_input)?;
    loaded.check(&params).map_err(|error| match error {
        ConfigureError::Fault(fault) => Error::failed(fault),
        other => Error::bad_input(other),
    })?;
    let checks = sateen_kit::check(&loaded, &params, scenario)?;
    let failed = checks.iter().filter(|check| check.outcome.is_err()).count();
    let row = |Check { name, outcome }: &Check| match outcome.clone() {
        Ok(seen) => [name.clone(), "ok".into(), seen],
        Err(why) => [name.clone(), "FAILED".into(), why],
    };
    say(table(["CHECK", "RESULT", "SEEN"], checks.iter().map(row)))?;
    match failed {
        0 => Ok(()),
        _ => Err(Error::failed(format!("{failed} of {} checks have failed", checks.len()))),
    }
}

fn inspect(name: &str) -> Result {
    let (plugin, loaded) = load(name)?;
    let (role, size) = (loaded.role(), output::bytes(plugin.bytes().len() as u64));
    say(format_args!("kind: {role}\nsize: {size}\ndigest: {}", plugin.digest()))?;
    // A plugin may refuse its own defaults, to make a parameter required.
    if let (Role::Optimizer, Ok(slots)) = (role, loaded.check(&Default::default())) {
        let slots = Vec::from_iter(slots.iter().map(|slot| match slot.shape {
            SlotShape::Element => slot.name.clone(),
            SlotShape::Row => format!("{} (per row)", slot.name),
        }));
        say(format_args!(
            "slots, by default: {}",
            if slots.is_empty() { "none".into() } else { slots.join(", ") }
        ))?;
    }
    let row = |Declared { name, help, default }: &Declared| {
        [name.clone(), default.to_string(), help.clone()]
    };
    match loaded.signature().parameters() {
        [] => say("parameters: none"),
        all => {
            say(format_args!("\n{}", table(["PARAMETER", "DEFAULT", "HELP"], all.iter().map(row))))
        }
    }
}
