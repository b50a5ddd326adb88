//! Finds the setting that a mistyped name stands for.

/// The most letters that may be added, dropped, changed or swapped.
const MAX_TYPOS: usize = 2;
/// Words of up to this length, such as `ms`, `min` and `max`, are units and bounds.
const SHORT_WORD_LEN: usize = 3;

fn with_dots(name: &str) -> String {
    name.to_lowercase().replace(['_', '-'], ".")
}

/// A hint must not lead to a setting with another meaning. So the two names may differ only by a few letters, and not in
/// a short word: `retention.mb` is no misspelling of `retention.ms`.
pub(crate) fn nearest(given: &str, known: impl Iterator<Item = &'static str>) -> Option<&'static str> {
    let given = with_dots(given);
    let typos = |known: &str| {
        let known = with_dots(known);
        let mut short_words = known.split('.').filter(|word| word.len() <= SHORT_WORD_LEN);
        let is_alike = short_words.all(|short| given.split('.').any(|word| word == short));
        Some(strsim::damerau_levenshtein(&known, &given)).filter(|&count| is_alike && count <= MAX_TYPOS)
    };
    known.filter_map(|name| Some((typos(name)?, name))).min().map(|(_, name)| name)
}
