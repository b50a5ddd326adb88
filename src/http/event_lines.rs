//! The dashboard's list of events. One failure of a node causes an event for each of its partitions, so such a run of
//! events is shown as one line.

use std::collections::BTreeMap;

use serde::Serialize;

use super::filter::Filter;
use crate::metadata::{Event, Image, is_internal_topic};

const MAX_LINES: usize = 300;
/// Events are merged only if they happened within this many milliseconds.
const MAX_RUN_MILLIS: i64 = 2000;

/// The lines to show, the newest first.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct EventLines<'a> {
    lines: Vec<Line<'a>>,
    /// How many older events match the filter, and did not fit.
    left_out: usize,
}

/// One event, which stands for `more` others of the same kind, reason and node.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line<'a> {
    time: i64,
    text: &'a str,
    is_alarming: bool,
    more: usize,
}

pub(super) fn event_lines<'a>(image: &'a Image, filter: &Filter, merges: bool) -> EventLines<'a> {
    let is_match = |event: &Event| match &event.partition {
        Some((topic, index)) => filter.partitions_of(topic)(*index),
        None => filter.matches_text(&event.text),
    };
    let events: Vec<_> = image.numbered_events(0).map(|(_, event)| event).filter(|event| is_match(event)).collect();
    let mut shown = EventLines::default();
    let mut line_of_run = BTreeMap::new();
    for event in events.into_iter().rev() {
        let topic = event.partition.as_ref().map(|(topic, _)| &**topic).filter(|_| merges);
        let key = (event.kind, event.reason, event.node);
        let run = line_of_run.get(&key).filter(|_| topic.is_some()).map(|&index: &usize| &mut shown.lines[index]);
        if let Some(line) = run.filter(|line| line.time - event.time < MAX_RUN_MILLIS) {
            line.more += 1;
            // The example should be one of the user's own topics.
            if !topic.is_some_and(is_internal_topic) {
                line.text = &event.text;
            }
        } else if shown.lines.len() < MAX_LINES {
            line_of_run.extend(topic.map(|_| (key, shown.lines.len())));
            shown.lines.push(Line { time: event.time, text: &event.text, is_alarming: event.is_alarming(), more: 0 });
        } else {
            shown.left_out += 1;
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use abreast_record::NodeId;

    use super::*;
    use crate::metadata::OFFSETS_TOPIC;
    use crate::metadata::{Change, EventKind, Reason};

    fn departures(all: impl IntoIterator<Item = (u32, &'static str, u32)>) -> Image {
        let mut image = Image::default();
        for (node, topic, index) in all {
            image.apply_change(&Change::Event(std::sync::Arc::new(Event {
                time: 0,
                partition: Some((topic.into(), index)),
                node: Some(NodeId(node)),
                kind: EventKind::IsrLeave,
                reason: Reason::Fenced,
                text: format!("{node} left {topic}-{index}"),
            })));
        }
        image
    }

    #[test]
    fn a_merged_line_is_about_one_node_and_names_a_topic_of_the_user() {
        let image = departures([(2, OFFSETS_TOPIC, 0), (2, "t", 0), (3, "t", 1), (2, OFFSETS_TOPIC, 1)]);
        let lines = |filter| {
            let shown = event_lines(&image, &Filter::new(filter), true).lines;
            shown.into_iter().map(|line| (line.text, line.more)).collect::<Vec<_>>()
        };
        assert_eq!(lines(""), [("2 left t-0", 2), ("3 left t-1", 0)]);
        assert_eq!(lines("T-1"), [("3 left t-1", 0)]);
    }

    #[test]
    fn the_events_that_do_not_fit_are_counted() {
        let image = departures((0..1000).map(|index| (1, "t", index)));
        let shown = event_lines(&image, &Filter::default(), false);
        assert_eq!((shown.lines.len(), shown.left_out), (300, 700));
    }
}
