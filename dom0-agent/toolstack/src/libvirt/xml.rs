//! What a domain's XML says about it.

use roxmltree::{Document, Node};
use uuid::Uuid;
use xfilter_guest::Error;
use xfilter_inspector::printable;
use xfilter_model::{Domain, Interface, OpenStack, State};

const NOVA_NAMESPACE: &str = "http://openstack.org/xmlns/libvirt/nova/";
const MAX_TEXT_BYTES: usize = 255;

fn child<'a, 'x>(parent: Node<'a, 'x>, name: &str) -> Option<Node<'a, 'x>> {
    parent.children().find(|node| node.tag_name().name() == name)
}

fn shown(text: &str) -> String {
    printable(&text.as_bytes()[..text.len().min(MAX_TEXT_BYTES)])
}

/// The XML does not tell a running domain's state, so that is `state`.
pub fn parse_domain(xml: &str, state: State) -> Result<Domain, Error> {
    let document = Document::parse(xml).map_err(|error| Error::Xml(shown(&error.to_string())))?;
    let root = document.root_element();
    let text = |name| {
        child(root, name).and_then(|node| node.text()).ok_or(Error::Xml(format!("no <{name}>")))
    };
    let (name, uuid) = (text("name")?, text("uuid")?);
    if !matches!(root.attribute("type"), Some("kvm" | "qemu")) {
        return Err(Error::Xml(format!("{} is not a QEMU or KVM domain", shown(name))));
    }
    let number = root.attribute("id").and_then(|id| id.parse().ok());
    let state = if number.is_some() { state } else { State::Stopped };
    let devices = child(root, "devices").filter(|_| state != State::Stopped);
    let interfaces =
        devices.iter().flat_map(Node::children).filter(|node| node.has_tag_name("interface"));
    Ok(Domain {
        name: name.into(),
        uuid: Uuid::try_parse(uuid.trim()).map_err(|_| Error::Xml("a bad <uuid>".into()))?,
        number: number.filter(|_| state != State::Stopped),
        pid: None,
        state,
        interfaces: interfaces.map(interface).collect(),
        openstack: child(root, "metadata").and_then(openstack),
    })
}

fn interface(node: Node<'_, '_>) -> Interface {
    let attribute = |element, name| child(node, element)?.attribute(name);
    let tap = match (node.attribute("type").unwrap_or_default(), attribute("target", "dev")) {
        ("bridge" | "network" | "ethernet" | "direct", Some(tap)) => Ok(tap.into()),
        (kind, _) => Err(format!("an interface of type {} has no tap on the host", shown(kind))),
    };
    Interface { name: shown(attribute("mac", "address").unwrap_or("?")), tap }
}

fn openstack(metadata: Node<'_, '_>) -> Option<OpenStack> {
    let instance = metadata.children().find(|node| {
        node.tag_name().namespace().is_some_and(|namespace| namespace.starts_with(NOVA_NAMESPACE))
    })?;
    let project = child(instance, "owner").and_then(|owner| child(owner, "project"));
    Some(OpenStack {
        instance: child(instance, "name").and_then(|name| name.text()).map(shown),
        project: project.and_then(|project| project.text()).map(shown),
        project_id: project.and_then(|project| project.attribute("uuid")).map(shown),
    })
}

#[test]
fn taps_are_told_from_interfaces_that_bypass_the_host() {
    let xml = |id| {
        format!(
            "<domain type='kvm' {id}><name>a b</name><uuid>{}</uuid><devices>
               <interface type='network'><target dev='vnet3'/></interface>
               <interface type='vhostuser'><target dev='vhu1'/></interface>
               <interface type='direct'><target dev='macvtap0'/></interface>
               <interface type='hostdev'/>
             </devices></domain>",
            Uuid::max()
        )
    };
    let running = parse_domain(&xml("id='7'"), State::Running).unwrap();
    let taps: Vec<_> = running.interfaces.iter().map(|nic| nic.tap.as_deref().ok()).collect();
    assert_eq!(
        (running.number, taps),
        (Some(7), vec![Some("vnet3"), None, Some("macvtap0"), None])
    );
    let stopped = parse_domain(&xml(""), State::Running).unwrap();
    assert_eq!((stopped.state, stopped.interfaces.len()), (State::Stopped, 0));
}
