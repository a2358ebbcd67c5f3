//! A sorted set of effect rules. Nearly all of a large one name a path and no program, and those are packed into a few bytes.

use std::collections::BTreeSet;
use std::fmt;

use serde::ser::SerializeSeq;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::rule::{ACCESSES, PLACES};
use super::{EffectRule, Leaf, Pattern};

#[derive(Clone, Default, PartialEq, Eq)]
pub struct RuleSet {
    packed: BTreeSet<Box<[u8]>>,
    others: BTreeSet<EffectRule>,
}

/// The access, the place, the folder, a zero, the kind of leaf and its name, which sorts as the rules do. Each byte of a text
/// is raised by one, for which UTF-8 has room, so that the zero stands alone.
fn pack(rule: &EffectRule) -> Option<Box<[u8]>> {
    let Pattern::Path { place, folder, leaf } = &rule.pattern else { return None };
    let (kind, name) = match leaf {
        Leaf::Tree => (0, ""),
        Leaf::Children => (1, ""),
        Leaf::Numbered(name) => (2, &**name),
        Leaf::Start(name) => (3, &**name),
        Leaf::Name(name) => (4, &**name),
    };
    let mut bytes = Vec::with_capacity(4 + folder.len() + name.len());
    bytes.extend([rule.access as u8, *place as u8]);
    bytes.extend(folder.bytes().map(|it| it + 1));
    bytes.extend([0, kind]);
    bytes.extend(name.bytes().map(|it| it + 1));
    Some(bytes.into())
}

fn unpack(bytes: &[u8]) -> EffectRule {
    let text = |raised: &[u8]| {
        String::from_utf8(raised.iter().map(|it| it - 1).collect()).expect("it was a string")
    };
    let end = 2 + memchr::memchr(0, &bytes[2..]).expect("a folder has an end");
    let name = text(&bytes[end + 2..]);
    let leaf = match bytes[end + 1] {
        0 => Leaf::Tree,
        1 => Leaf::Children,
        2 => Leaf::Numbered(name),
        3 => Leaf::Start(name),
        _ => Leaf::Name(name),
    };
    let (access, place) = (ACCESSES[usize::from(bytes[0])].0, PLACES[usize::from(bytes[1])].0);
    let pattern = Pattern::Path { place, folder: text(&bytes[2..end]), leaf };
    EffectRule { access, pattern, program: None }
}

fn packed(rule: &EffectRule) -> Option<Box<[u8]>> {
    rule.program.is_none().then(|| pack(rule))?
}

fn merged<'a>(
    packed: impl Iterator<Item = &'a Box<[u8]>>,
    others: impl Iterator<Item = &'a EffectRule>,
) -> impl Iterator<Item = EffectRule> {
    let (mut packed, mut others) = (packed.map(|it| unpack(it)).peekable(), others.peekable());
    std::iter::from_fn(move || match (packed.peek(), others.peek()) {
        (Some(one), Some(&other)) if one > other => others.next().cloned(),
        (Some(_), _) => packed.next(),
        (None, _) => others.next().cloned(),
    })
}

impl RuleSet {
    pub fn len(&self) -> usize {
        self.packed.len() + self.others.len()
    }

    pub fn contains(&self, rule: &EffectRule) -> bool {
        packed(rule).map_or_else(|| self.others.contains(rule), |it| self.packed.contains(&it))
    }

    /// Returns whether it is new.
    pub fn insert(&mut self, rule: EffectRule) -> bool {
        match packed(&rule) {
            Some(bytes) => self.packed.insert(bytes),
            None => self.others.insert(rule),
        }
    }

    pub fn remove(&mut self, rule: &EffectRule) {
        match packed(rule) {
            Some(bytes) => self.packed.remove(&bytes),
            None => self.others.remove(rule),
        };
    }

    pub fn iter(&self) -> impl Iterator<Item = EffectRule> {
        merged(self.packed.iter(), self.others.iter())
    }

    /// From `first` on, which names a path and no program.
    pub fn starting_at(&self, first: EffectRule) -> impl Iterator<Item = EffectRule> {
        merged(self.packed.range(pack(&first).unwrap_or_default()..), self.others.range(first..))
    }

    /// The rules that name a program, or no path.
    pub fn others(&self) -> &BTreeSet<EffectRule> {
        &self.others
    }
}

impl fmt::Debug for RuleSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

impl Serialize for RuleSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // TOML lays a list out by its length, so that must be known.
        let mut rules = serializer.serialize_seq(Some(self.len()))?;
        self.iter().try_for_each(|rule| rules.serialize_element(&rule))?;
        rules.end()
    }
}

impl<'de> Deserialize<'de> for RuleSet {
    /// Packs each rule as it comes, so that all are never unpacked at once.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct RulesVisitor;

        impl<'de> de::Visitor<'de> for RulesVisitor {
            type Value = RuleSet;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a sequence")
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, mut rules: A) -> Result<RuleSet, A::Error> {
                let (mut all, mut others) = (Vec::new(), BTreeSet::new());
                while let Some(rule) = rules.next_element::<EffectRule>()? {
                    match packed(&rule) {
                        Some(bytes) => all.push(bytes),
                        None => _ = others.insert(rule),
                    }
                }
                Ok(RuleSet { packed: all.into_iter().collect(), others })
            }
        }

        deserializer.deserialize_seq(RulesVisitor)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn any_rule() -> impl Strategy<Value = EffectRule> {
        let text = || "[\0a/é\u{10ffff}]{0,3}";
        let leaf = prop_oneof![
            Just(Leaf::Tree),
            Just(Leaf::Children),
            text().prop_map(Leaf::Numbered),
            text().prop_map(Leaf::Start),
            text().prop_map(Leaf::Name),
        ];
        let path = (select(&PLACES[..]), text(), leaf)
            .prop_map(|((place, _), folder, leaf)| Pattern::Path { place, folder, leaf });
        let pattern = prop_oneof![4 => path, 1 => text().prop_map(Pattern::Name)];
        (select(&ACCESSES[..]), pattern, prop::option::weighted(0.2, text()))
            .prop_map(|((access, _), pattern, program)| EffectRule { access, pattern, program })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), cases: 32, ..ProptestConfig::default() })]

        #[test]
        fn it_behaves_as_a_plain_sorted_set(rules in prop::collection::vec(any_rule(), 1..200)) {
            let (mut set, mut plain) = (RuleSet::default(), BTreeSet::new());
            for rule in &rules {
                prop_assert_eq!(set.insert(rule.clone()), plain.insert(rule.clone()));
            }
            for rule in rules.iter().step_by(3) {
                set.remove(rule);
                plain.remove(rule);
            }
            prop_assert!(set.len() == plain.len() && set.iter().eq(plain.iter().cloned()));
            for rule in &rules {
                prop_assert_eq!(set.contains(rule), plain.contains(rule));
                if packed(rule).is_some() {
                    let later = plain.range(rule.clone()..).take(4).cloned();
                    prop_assert!(set.starting_at(rule.clone()).take(4).eq(later));
                }
            }
        }
    }
}
