//! The dashboard's filter, which selects partitions and events by the text that the user typed.

/// The text of the filter. Letter case does not matter.
#[derive(Default)]
pub(super) struct Filter(String);

impl Filter {
    pub fn new(text: &str) -> Filter {
        Filter(text.trim().to_lowercase())
    }

    pub fn matches_text(&self, text: &str) -> bool {
        self.0.is_empty() || text.to_lowercase().contains(&self.0)
    }

    /// Which partitions of the topic match: all of them if the text is part of the topic's name, or else the one that
    /// the text names in the form `orders-4`.
    pub fn partitions_of(&self, topic: &str) -> impl Fn(u32) -> bool + use<> {
        let name = format!("{}-", topic.to_lowercase());
        let matches_all = name.contains(&self.0);
        let named = self.0.rfind('-').map(|dash| self.0.split_at(dash + 1)).filter(|(stem, _)| name.ends_with(stem));
        let named = named.and_then(|(_, index)| index.parse().ok());
        move |index| matches_all || named == Some(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_finds_a_part_of_a_name_or_one_partition_in_any_letter_case() {
        let found = |text, topic| {
            let matches = Filter::new(text).partitions_of(topic);
            [0, 4, 40].into_iter().filter(|&index| matches(index)).collect::<Vec<_>>()
        };
        for text in ["", " RDER ", "my-orders-"] {
            assert_eq!(found(text, "My-Orders"), [0, 4, 40], "{text}");
        }
        assert_eq!([found("orders-4", "My-Orders"), found("MY-ORDERS-40", "My-Orders")], [[4], [40]]);
        assert_eq!(found("orders-4", "orders-42"), [0, 4, 40]);
        assert!(found("orders-4", "orders-eu").is_empty() && found("4", "orders").is_empty());
    }
}
