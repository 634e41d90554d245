//! Carries out `sateen swap`, up to the point where an optimizer goes to the servers.

mod optimizer;
mod shadow;

use std::cell::Cell;
use std::fs;
use std::rc::Rc;
use std::sync::Arc;

use sateen_machine::write_atomically;
use sateen_model::{ActivePlugin, Refusal, Role, Swap, choices};
use sateen_planner::swaps::kept_params;
use sateen_planner::{Input, Ticket};
use sateen_sandbox::{Loaded, Plugin, Sandbox};
use sateen_status::Event;
use sateen_wire::{HoldStub, off_thread};
use tokio::sync::Mutex;

use crate::core::Core;

type Result<T = ()> = std::result::Result<T, Refusal>;

pub(crate) struct Swaps {
    core: Rc<Core>,
    sandbox: Arc<Sandbox>,
    /// Held while a plugin is compiled, which can take much memory.
    compiling: Mutex<()>,
    /// How many swaps may have written a plugin file that the stored state does not name yet.
    placing_files: Cell<usize>,
    /// A swap that a rollback has preempted, and that must be offered again.
    pub(crate) overtaken: Cell<Option<Ticket>>,
}

impl Swaps {
    pub(crate) fn new(core: Rc<Core>, sandbox: Arc<Sandbox>) -> Self {
        Self {
            core,
            sandbox,
            compiling: Default::default(),
            placing_files: Default::default(),
            overtaken: Default::default(),
        }
    }

    /// Carries out a swap, and answers `ticket` in the same stored change that makes it.
    pub(crate) async fn swap(&self, ticket: Ticket, swap: &Swap) -> Result {
        let _held = match swap.step {
            Some(step) if step < self.core.stored.start.step => {
                self.core
                    .answer(ticket, Ok(format!("its swap at step {step} came before the resume")));
                return Ok(());
            }
            Some(step) => tokio::try_join!(self.hold_at(step), self.load(swap))?.0,
            None => None,
        };
        let is_next =
            || self.core.state.borrow().commands.swaps.is_next(ticket, &self.core.stored.plugins);
        self.core.until(|_| Ok(is_next().then_some(()))).await?;
        self.placing_files.update(|swaps| swaps + 1);
        let done = self.swap_now(ticket, swap).await;
        self.placing_files.update(|swaps| swaps - 1);
        done
    }

    async fn swap_now(&self, ticket: Ticket, swap: &Swap) -> Result {
        let (name, plugin, loaded) = self.load(swap).await?;
        let role = loaded.role();
        if role != Role::Optimizer && swap.shadow.is_some() {
            return Err(Refusal::Invalid("only an optimizer has a shadow run".into()));
        }
        if role == Role::Optimizer {
            self.core.await_servers().await?;
        }
        let checked = async || {
            let active = self.check(&name, swap, &plugin, &loaded).await?;
            if self.core.planner.borrow().is_ending() {
                return Err(self.core.planner.borrow().ending_refusal());
            }
            // Files are changed only by a master that still leads.
            self.core.durable().await;
            let (path, plugin) = (self.core.dir.plugin_file(&active.digest), plugin.clone());
            off_thread(move || write_atomically(&path, plugin.bytes()))
                .await
                .map_err(Refusal::Failed)?;
            if role == Role::Optimizer {
                let spread = self.core.cluster.spread(Some(sateen_spec::SERVERS)).await;
                spread.map_err(|error| Refusal::Failed(error.to_string()))?;
            }
            Ok(active)
        };
        let told = match (role, swap.shadow) {
            (Role::Optimizer, None) => return self.swap_optimizer(ticket, &name, checked).await,
            (Role::Optimizer, Some(limit)) => self.shadow(&name, checked().await?, limit).await?,
            _ => self.put_in_place(role, &name, checked().await?, None),
        };
        self.core.answer(ticket, Ok(told));
        Ok(())
    }

    /// Returns when the job is at `step` or beyond. In sync mode the hold then keeps it there.
    async fn hold_at(&self, step: u64) -> Result<Option<HoldStub>> {
        // The wait is for training itself, so it has no limit but the job's end.
        let reached = self.core.on_roster(async |server| {
            let hold = server.hold(self.core.tenure.epoch, step).await?;
            if hold.step() > step {
                return Ok(None);
            }
            hold.reach(None).await.map(|_| Some(hold))
        });
        tokio::select! {
            reached = reached => reached,
            ending = self.core.await_ending() => Err(ending),
        }
    }

    /// Compiles the plugin, and finds the name under which the job uses it.
    async fn load(&self, swap: &Swap) -> Result<(String, Arc<Plugin>, Arc<Loaded>)> {
        let uses = self.core.stored.plugins.called(&swap.name);
        if uses.is_empty() {
            let keys = Vec::from_iter(
                self.core.stored.plugins.iter().map(|(role, name, _)| role.key(name)),
            );
            let hint = choices(&swap.name, keys.iter().map(String::as_str));
            return Err(Refusal::Invalid(format!(
                "the job has no plugin called `{}`; {hint}",
                swap.name
            )));
        }
        let (roles, name) = (Vec::from_iter(uses.iter().map(|it| it.0)), uses[0].1.clone());
        let (sandbox, Swap { plugin, folder, params, .. }) = (self.sandbox.clone(), swap.clone());
        let load = move || {
            let plugin = Plugin::find(&plugin, &folder, &roles)?;
            let loaded = sandbox.load_any(&plugin, &roles).map_err(|error| error.to_string())?;
            loaded.signature().read(&params).map_err(|error| error.to_string())?;
            Ok::<_, String>((name, plugin.into(), loaded.into()))
        };
        let _alone = self.compiling.lock().await;
        off_thread(load).await.map_err(Refusal::Invalid)
    }

    /// Completes the plugin's parameters, and tries one call with them.
    async fn check(
        &self,
        name: &str,
        swap: &Swap,
        plugin: &Plugin,
        loaded: &Arc<Loaded>,
    ) -> Result<ActivePlugin> {
        let (digest, running) =
            (plugin.digest(), self.core.state.borrow().plugins.of(loaded.role())[name].clone());
        let bundled = Plugin::bundled(&swap.plugin).map(|_| &*swap.plugin);
        let mut given = kept_params(&running, &digest, bundled);
        let (loaded, typed, view) = (loaded.clone(), swap.params.clone(), self.core.view().await);
        let check = move || {
            given.extend(loaded.signature().read(&typed)?);
            let params = loaded.signature().complete(&given)?;
            loaded.try_out(&params, view).map(|()| (given, params))
        };
        let (given, params) = off_thread(check).await.map_err(Refusal::Invalid)?;
        Ok(ActivePlugin {
            swapped: true,
            ..ActivePlugin::new(&swap.plugin, digest, &given, params)
        })
    }

    /// Records a swap, and returns the line that tells the user of it.
    fn put_in_place(
        &self,
        role: Role,
        name: &str,
        active: ActivePlugin,
        step: Option<u64>,
    ) -> String {
        let (ActivePlugin { plugin, digest, params, .. }, name) = (active.clone(), name.to_owned());
        let from = self.core.state.borrow().plugins.of(role)[&name].plugin.clone();
        self.core.state.borrow_mut().plugins.set(role, &name, active);
        if role == Role::Placement {
            self.core
                .observe(Input::PolicySwapped { policy: name.clone(), plugin: plugin.clone() });
        }
        self.core.announce(Event::PluginSwapped { role, name, from, plugin, digest, params, step })
    }

    /// Removes unused plugin files, but not while a save may copy one or a swap may have added one.
    pub(crate) async fn remove_unused_files(&self) {
        let _alone = self.core.switching.lock().await;
        let in_use = || {
            let state = self.core.state.borrow();
            let active =
                state.plugins.iter().chain(self.core.stored.plugins.iter()).map(|(_, _, it)| it);
            let all =
                active.chain(state.fleet.optimizers().versions().map(|version| &version.plugin));
            Vec::from_iter(all.map(|it| self.core.dir.plugin_file(&it.digest)))
        };
        // Keep the files that a successor could still need, and those that came into use meanwhile.
        let mut used = in_use();
        self.core.durable().await;
        used.extend(in_use());
        if self.placing_files.get() > 0 {
            return;
        }
        let files = fs::read_dir(self.core.dir.plugins()).into_iter().flatten().flatten();
        // A file that cannot be removed goes with the next swap, or the next run.
        files
            .map(|file| file.path())
            .filter(|it| !used.contains(it))
            .for_each(|it| _ = fs::remove_file(it));
    }
}
