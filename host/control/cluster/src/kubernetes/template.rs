//! Merges pod templates.

use serde_json::Value;

/// The name of the container that runs the job's program. It is the default for one without a name.
pub(super) const MAIN: &str = "main";

/// The merge key of a list's item. The mount path comes first, since a volume can be mounted twice.
fn identity(item: &Value) -> Option<&Value> {
    item.get("mountPath").or(item.get("name"))
}

/// Merges objects by key, and lists by their items' names. Items without a match are appended, and
/// all other values are replaced.
pub(super) fn merge(below: &mut Value, above: &Value) {
    match (below, above) {
        (Value::Object(below), Value::Object(above)) => {
            above
                .iter()
                .for_each(|(key, value)| merge(below.entry(key).or_insert(Value::Null), value));
        }
        (Value::Array(below), Value::Array(above)) => {
            for item in above {
                let is_same = |own: &&mut Value| {
                    *own == item || identity(own).is_some_and(|it| Some(it) == identity(item))
                };
                match below.iter_mut().find(is_same) {
                    Some(own) => merge(own, item),
                    None => below.push(item.clone()),
                }
            }
        }
        (below, above) => *below = above.clone(),
    }
}

/// Merges a user's template into `pod`, taking a container without a name for [`MAIN`].
pub(super) fn lay_over(pod: &mut Value, template: &Value) {
    let mut template = template.clone();
    let containers = template.pointer_mut("/spec/containers").and_then(Value::as_array_mut);
    for container in containers.into_iter().flatten().filter_map(Value::as_object_mut) {
        container.entry("name").or_insert(MAIN.into());
    }
    merge(pod, &template);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn named_items_are_merged_and_others_added() {
        let mut pod = json!({"spec": {
            "priority": 1,
            "tolerations": [{"key": "a"}],
            "containers": [{"name": "main", "image": "x", "resources": {"limits": {"cpu": "1"}}}],
        }});
        let template = json!({"spec": {
            "priority": 2,
            "tolerations": [{"key": "a"}, {"key": "b"}],
            "containers": [{"resources": {"limits": {"gpu": 2}}}, {"name": "side"}],
        }});
        lay_over(&mut pod, &template);
        let main =
            json!({"name": "main", "image": "x", "resources": {"limits": {"cpu": "1", "gpu": 2}}});
        let tolerations = json!([{"key": "a"}, {"key": "b"}]);
        assert_eq!(
            pod["spec"],
            json!({"priority": 2, "tolerations": tolerations, "containers": [main, {"name": "side"}]})
        );
    }
}
