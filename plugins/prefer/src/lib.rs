//! Places on one of some hosts, or else in one of some racks, and only where all labels match.

use std::time::Duration;

use sateen_sdk::{Params, Placement, Request, Verdict};

struct Prefer {
    hosts: Vec<String>,
    racks: Vec<String>,
    labels: Vec<(String, String)>,
    required: bool,
    relax_after: Duration,
}

impl Placement for Prefer {
    fn new(params: &mut Params) -> Self {
        let prefer = Self {
            hosts: params.texts("hosts", "Names of nodes"),
            racks: params.texts("racks", "Names of racks"),
            labels: params.table("labels", "Labels that the node must all have"),
            required: params.flag("required", false, "Stay pending rather than go elsewhere"),
            relax_after: params.duration("relax_after", "5s", "The wait before any node will do"),
        };
        if prefer.hosts.is_empty() && prefer.racks.is_empty() && prefer.labels.is_empty() {
            params.refuse("hosts", "is needed, unless there are `racks` or `labels`");
        }
        prefer
    }

    fn place(&self, request: &Request) -> Vec<Verdict> {
        let places =
            request.is_named(&self.hosts).into_iter().zip(request.is_in_racks(&self.racks));
        let mut fits = Vec::from_iter(places.map(|(host, rack)| Fit { host, rack, lacks: None }));
        for (key, value) in &self.labels {
            for (fit, _) in
                fits.iter_mut().zip(request.has_label(key, value)).filter(|(_, has)| !has)
            {
                fit.lacks.get_or_insert((key, value));
            }
        }

        let relaxed = !self.required && request.has_waited(self.relax_after);
        let anywhere = self.hosts.is_empty() && self.racks.is_empty();
        let verdict = |Fit { host, rack, lacks }| match lacks {
            Some((key, value)) if !relaxed => {
                Verdict::Refuse(["it lacks the label ", key, "=", value].concat())
            }
            _ if !(relaxed || anywhere || host || rack) => {
                Verdict::Refuse("it is not among the preferred hosts and racks".into())
            }
            _ => Verdict::Score(
                4.0 * f64::from(lacks.is_none()) + 2.0 * f64::from(host) + f64::from(rack),
            ),
        };
        fits.into_iter().map(verdict).collect()
    }
}

/// How one node meets the preferences.
struct Fit<'a> {
    host: bool,
    rack: bool,
    /// The first label that it lacks.
    lacks: Option<(&'a str, &'a str)>,
}

sateen_sdk::export_placement!(Prefer);
