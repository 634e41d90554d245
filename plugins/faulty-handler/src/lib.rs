//! Logs each event under a number that it keeps in its state. On each event whose logged line
//! contains `on`, it does what the words of `do` say.

use std::hint::black_box;
use std::time::Duration;

use sateen_sdk::{Event, Handler, Job, Params, log};

struct Faulty {
    on: String,
    acts: Vec<String>,
}

impl Handler for Faulty {
    type State = (u32, Vec<u8>);

    fn new(params: &mut Params) -> Self {
        Self { on: params.text("on", "never", ""), acts: params.texts("do", "") }
    }

    fn handle(
        &self,
        event: &Event,
        _: Duration,
        job: &Job,
        (count, ballast): &mut Self::State,
    ) -> Result<(), String> {
        *count += 1;
        let line = format!("event {count}: {event:?}");
        log(&line);
        for act in self.acts.iter().filter(|_| line.contains(&self.on)) {
            match act.split(' ').collect::<Vec<_>>()[..] {
                ["loop"] => while black_box(true) {},
                ["trap"] => panic!("giving up"),
                ["error"] => return Err("it will not".into()),
                ["hoard"] => ballast.resize(1 << 20, 1),
                ["flood"] => (0..1000).for_each(|_| job.abort("flood")),
                ["abort"] => job.abort("enough"),
                ["timer"] => job.check_again(Duration::from_millis(20)),
                ["scale", group, size] => job.scale(group, size.parse().unwrap()),
                ["restart", group, id] => job.restart(group, id.parse().ok()),
                ["send", group] => job.send(Some(group), "hello", &[("from", &job.name())]),
                ["checkpoint"] => job.checkpoint(),
                ["swap", name, plugin] => job.swap(name, plugin, &[]),
                ["swap", name, plugin, lr, step] => {
                    job.swap_at(step.parse().unwrap(), name, plugin, &[("lr", lr)]);
                }
                ["view", group] => log(&format!(
                    "view: {:?}, {} of {}, step {}, loss {:?}",
                    job.groups(),
                    job.actual(group),
                    job.expected(group),
                    job.step(),
                    job.metric("loss")
                )),
                ["figures"] => log(&format!(
                    "figures: {:?}",
                    (job.tables(), job.trainers(), job.followers(), job.bottleneck())
                )),
                _ => unreachable!(),
            }
        }
        Ok(())
    }
}

sateen_sdk::export_handler!(Faulty);
