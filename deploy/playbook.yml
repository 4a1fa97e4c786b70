# Installs or upgrades the agent on many devices, from a commit of this clone. See docs/devices.md.
#
#   export EMBERFL_JOIN_TOKEN=$(emberfl token create --uses 20)
#   ansible-playbook -i inventory.ini deploy/playbook.yml -e emberfl_task=mnist -e emberfl_data=/data
- name: Install the emberfl agent
  hosts: "{{ emberfl_hosts | default('all') }}"
  become: true
  gather_facts: false
  vars:
    ansible_pipelining: true # The token then reaches no file on the device.
    join_token: "{{ emberfl_token | default(lookup('ansible.builtin.env', 'EMBERFL_JOIN_TOKEN')) }}"
    join_options: ["--token-file=-", "--name={{ emberfl_name | default(inventory_hostname) }}"]
    task_options: ["--task={{ emberfl_task | default('') }}", "--data={{ emberfl_data | default('') }}"]
    key_options: >-
      {{ (['--trust=/opt/emberfl-source/trusted.pub'] if emberfl_trust is defined else [])
         + (['--key-holder'] if emberfl_key_holder | default(false) | bool else []) }}

  tasks:
    - name: Install from a copy of the source
      block:
        - name: Make a folder on this machine
          ansible.builtin.tempfile:
            state: directory
          register: here
          delegate_to: localhost
          become: false
          run_once: true
          changed_when: false

        - name: Pack the commit
          ansible.builtin.command:
            argv:
              - git
              - archive
              - --output={{ here.path }}/source.tar.gz
              - "{{ emberfl_revision | default('HEAD') }}"
            chdir: "{{ playbook_dir }}/.."
          delegate_to: localhost
          become: false
          run_once: true
          changed_when: false

        - name: Make a folder on the device # Not in /run or /tmp, which may be noexec.
          ansible.builtin.file:
            path: /opt/emberfl-source
            state: "{{ item }}"
            mode: "0755"
          loop: [absent, directory]
          changed_when: false

        - name: Unpack the commit
          ansible.builtin.unarchive:
            src: "{{ here.path }}/source.tar.gz"
            dest: /opt/emberfl-source
          changed_when: false

        - name: Copy the task's files
          ansible.builtin.copy:
            src: "{{ item }}"
            dest: /srv/emberfl/
            mode: "0644"
            directory_mode: "0755"
          loop: "{{ emberfl_task_files | default([]) }}"

        - name: Check that the key to trust is a public one
          ansible.builtin.assert:
            that: "'PRIVATE KEY' not in lookup('ansible.builtin.file', emberfl_trust)"
            fail_msg: emberfl_trust is a private key, which no device needs; give its .pub file
            quiet: true
          when: emberfl_trust is defined

        - name: Copy the key to trust
          ansible.builtin.copy:
            src: "{{ emberfl_trust }}"
            dest: /opt/emberfl-source/trusted.pub
            mode: "0644"
          when: emberfl_trust is defined
          changed_when: false

        - name: See whether the device has joined
          ansible.builtin.stat:
            path: /var/lib/emberfl-agent/membership.json
          register: membership

        - name: Run the installer
          ansible.builtin.command:
            argv: >-
              {{ ['/opt/emberfl-source/deploy/install'] + task_options + key_options
                 + ([] if membership.stat.exists else join_options)
                 + emberfl_options | default([]) }}
            stdin: "{{ join_token }}"
            expand_argument_vars: false
          register: installer
          no_log: true
          failed_when: false
          changed_when: installer.rc == 0 and 'Nothing changed' not in installer.stdout

        - name: Say why the installer failed
          ansible.builtin.fail:
            msg: "{{ installer.stderr | default('') or installer.msg }}"
          when: installer.rc | default(1) != 0

      always:
        - name: Remove the device's copy
          ansible.builtin.file:
            path: /opt/emberfl-source
            state: absent
          changed_when: false

        - name: Remove this machine's copy
          ansible.builtin.file:
            path: "{{ here.path }}"
            state: absent
          delegate_to: localhost
          become: false
          run_once: true
          changed_when: false
