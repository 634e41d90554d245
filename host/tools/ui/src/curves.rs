//! A job's history, thinned so that a run of any length fits a chart.

use std::collections::BTreeMap;

use sateen_status::Sample;
use serde_json::{Value, json};

const MAX_POINTS: usize = 2000;
/// The number of newest points, which are never thinned.
const RECENT_POINTS: usize = 500;

/// The rate is a mean over at least this many steps, since samples do not fall on their ends.
const RATE_STEPS: u64 = 8;

/// Columns of equal length. A metric keeps its value until the next. It is NaN before its first, and
/// infinite while it is not finite.
#[derive(Default)]
pub(crate) struct Curves {
    times: Vec<f64>,
    steps: Vec<u64>,
    metrics: BTreeMap<String, Vec<f64>>,
}

impl Curves {
    pub(crate) fn add(&mut self, Sample { time, step, mut metrics }: Sample) {
        for name in metrics.keys() {
            self.metrics.entry(name.clone()).or_insert_with(|| vec![f64::NAN; self.times.len()]);
        }
        for (name, values) in &mut self.metrics {
            let new = metrics.remove(name).map(|value| value.unwrap_or(f64::INFINITY));
            values.push(new.or(values.last().copied()).unwrap_or(f64::NAN));
        }
        // Keeps times increasing, though a clock can be set back or a master can change machines.
        self.times.push(self.times.last().map_or(time, |last| time.max(last + 0.001)));
        self.steps.push(step);
        if self.times.len() > MAX_POINTS {
            self.thin();
        }
    }

    /// Thins older points to an even spread in time. A value that is not finite is never lost.
    fn thin(&mut self) {
        let older = self.times.len() - RECENT_POINTS;
        // The bucket width is a power of two, so each thinning keeps all or half of the borders.
        let stretch =
            ((self.times[older] - self.times[0]) / (MAX_POINTS / 2) as f64).log2().ceil().exp2();
        let stretch_of = |at: usize| ((self.times[at] - self.times[0]) / stretch) as u64;
        let stays = |at: usize| at == 0 || at >= older || stretch_of(at) != stretch_of(at + 1);
        let stays = Vec::from_iter((0..self.times.len()).map(stays));
        for values in self.metrics.values_mut() {
            for at in (0..older).filter(|&at| !stays[at]) {
                if values[at].is_infinite() {
                    values[at + 1] = values[at];
                }
            }
            keep(values, &stays);
        }
        keep(&mut self.times, &stays);
        keep(&mut self.steps, &stays);
    }

    pub(crate) fn with(&self, metric: &str) -> Value {
        let values = self.metrics.get(metric).cloned();
        let values = values.unwrap_or_else(|| vec![f64::NAN; self.times.len()]);
        let broken = Vec::from_iter((0..values.len()).filter(|&at| values[at].is_infinite()));
        json!({"time": self.times, "step": self.steps, "value": values, "broken": broken, "rate": self.rates()})
    }

    /// The steps a second at each point. A job has none as it goes back to a checkpoint.
    fn rates(&self) -> Vec<Option<f64>> {
        // The time and the step of each point at which the step has changed.
        let (mut changes, mut rate) = (Vec::<(f64, u64)>::new(), 0.0);
        let at_point = |(&time, &step): (&f64, &u64)| {
            match changes.last() {
                Some(&(since, last)) if step == last => {
                    let is_overdue = (time - since) * rate > 3.0;
                    return Some(if is_overdue { 0.0 } else { rate });
                }
                Some(&(_, last)) if step > last => {
                    let earlier = changes.iter().rfind(|it| it.1 + RATE_STEPS <= step);
                    // The first point can be from long before training began.
                    let (since, from) = *earlier.or(changes.get(1)).unwrap_or(&changes[0]);
                    rate = (step - from) as f64 / (time - since);
                }
                _ => (changes, rate) = (Vec::new(), 0.0),
            }
            changes.push((time, step));
            (changes.len() > 1).then_some(rate)
        };
        self.times.iter().zip(&self.steps).map(at_point).collect()
    }
}

fn keep<T>(column: &mut Vec<T>, stays: &[bool]) {
    let mut stays = stays.iter();
    column.retain(|_| stays.next() == Some(&true));
}

#[cfg(test)]
mod tests {
    use sateen_journal::JournalReader;

    use super::*;

    #[test]
    fn a_long_run_keeps_its_span_its_latest_detail_and_a_moment_that_was_not_finite() {
        let mut curves = Curves::default();
        for step in 0..100_000 {
            let metrics =
                (77..79).contains(&step).then(|| ("auc".into(), (step == 78).then_some(0.5)));
            let metrics = metrics.into_iter().collect();
            curves.add(Sample { time: step as f64, step, metrics });
        }
        let steps = &curves.steps;
        assert!(steps.len() <= MAX_POINTS && steps[0] == 0);
        assert!(steps.ends_with(&Vec::from_iter(99_500..100_000)));
        assert!(steps.windows(2).all(|pair| pair[1] - pair[0] <= 128));
        assert_eq!(curves.metrics["auc"][1..4], [f64::INFINITY, 0.5, 0.5]);
    }

    #[test]
    fn the_rate_is_steady_for_slow_steps_and_zero_in_a_stall() {
        for seconds in [0.003, 0.7, 2.0, 2.2] {
            let mut curves = Curves::default();
            for time in (0..200).map(|it| f64::from(it) / 2.0) {
                let step = (time.min(80.0) / seconds) as u64;
                curves.add(Sample { time, step, metrics: BTreeMap::new() });
            }
            let rates = curves.rates();
            assert!(rates[40..160].iter().all(|it| (it.unwrap() * seconds - 1.0).abs() < 0.1));
            assert_eq!(rates[199], Some(0.0));
        }
    }

    #[test]
    fn a_released_history_is_read() {
        let path =
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/fixtures/released/history-1");
        let (mut history, mut curves) = (JournalReader::new(path.as_ref()), Curves::default());
        std::iter::from_fn(|| history.read()).for_each(|sample| curves.add(sample));
        let time = [1798379000.25, 1798379000.75, 1798379001.25];
        let read = curves.with("loss");
        assert_eq!([&read["time"], &read["step"]], [&json!(time), &json!([0, 40, 90])]);
        assert_eq!([&read["value"], &read["broken"]], [&json!([null, 0.5, null]), &json!([2])]);
    }
}
