apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  annotations:
    workflows.argoproj.io/description: Rewrite tasks to sit at the edge of what a model can do.
  name: lorimer-synthesize
spec:
  arguments:
    parameters:
    - description: A Hugging Face name, or s3://bucket/folder.
      name: model
      value: HuggingFaceTB/SmolLM2-135M-Instruct
    - description: builtin, s3://bucket/folder, or a git repository as URL#REF:FOLDER.
      name: tasks
      value: builtin
    - description: 'Harnesses to train in, like claude-code,codex,S0T1O2C0W1. Empty: 18 white-box ones.'
      name: harnesses
      value: ''
    - description: GPUs for each model server. With any, it is vLLM.
      name: engine_gpus
      value: '0'
    - description: 'Any other config keys, separated by spaces: train.steps=10 episode.max_turns=6'
      name: settings
      value: ''
    - description: 's3://bucket/folder, to resume a run. Empty: a new one under LORIMER_STORE.'
      name: run
      value: ''
    - description: The CPU stage image that `make images` pushed. The names of the others follow from it.
      name: image
      value: lorimer:0.1.0
  artifactRepositoryRef:
    configMap: lorimer-artifacts
    key: repository
  entrypoint: main
  serviceAccountName: lorimer
  templates:
  - dag:
      tasks:
      - arguments:
          parameters:
          - name: goal
            value: synthesize
          - name: model
            value: '{{workflow.parameters.model}}'
          - name: tasks
            value: '{{workflow.parameters.tasks}}'
          - name: harnesses
            value: '{{workflow.parameters.harnesses}}'
          - name: engine_gpus
            value: '{{workflow.parameters.engine_gpus}}'
          - name: settings
            value: '{{workflow.parameters.settings}}'
          - name: run
            value: '{{workflow.parameters.run}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        name: start
        template: start
      - arguments:
          parameters:
          - name: run
            value: '{{tasks.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        dependencies:
        - start
        name: prepare
        template: prepare
      - arguments:
          parameters:
          - name: run
            value: '{{tasks.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        dependencies:
        - prepare
        name: probe
        template: probe
      - arguments:
          parameters:
          - name: run
            value: '{{tasks.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
          - name: round
            value: '1'
        dependencies:
        - probe
        name: curriculum
        template: curriculum
      - arguments:
          parameters:
          - name: run
            value: '{{tasks.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
          - name: round
            value: '1'
        dependencies:
        - curriculum
        name: synthesis
        template: synthesis
      - arguments:
          parameters:
          - name: run
            value: '{{tasks.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        dependencies:
        - synthesis
        name: publish
        template: publish
    name: main
  - container:
      args:
      - stage
      - start
      - --retries=2
      - --goal={{inputs.parameters.goal}}
      - --field=model={{inputs.parameters.model}}
      - --field=tasks={{inputs.parameters.tasks}}
      - --field=rounds={{inputs.parameters.rounds}}
      - --field=harness.train={{inputs.parameters.harnesses}}
      - --field=harness.held_out={{inputs.parameters.held_out_harnesses}}
      - --field=train.gpus={{inputs.parameters.train_gpus}}
      - --field=engine.gpus={{inputs.parameters.engine_gpus}}
      - --field=cluster.workers={{inputs.parameters.workers}}
      - --field=series={{inputs.parameters.series}}
      - --settings={{inputs.parameters.settings}}
      - --run={{inputs.parameters.run}}
      - --output=location=/tmp/outputs/location
      - --output=round_numbers=/tmp/outputs/round_numbers
      - --output=worker_numbers=/tmp/outputs/worker_numbers
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: 100m
          memory: 1Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - default: train
        description: train, evaluate or synthesize.
        name: goal
      - default: HuggingFaceTB/SmolLM2-135M-Instruct
        description: A Hugging Face name, or s3://bucket/folder.
        name: model
      - default: builtin
        description: builtin, s3://bucket/folder, or a git repository as URL#REF:FOLDER.
        name: tasks
      - default: '2'
        description: How many times to rewrite tasks, train and evaluate.
        name: rounds
      - default: ''
        description: 'Harnesses to train in, like claude-code,codex,S0T1O2C0W1. Empty: 18 white-box ones.'
        name: harnesses
      - default: ''
        description: 'Harnesses only to evaluate in. Empty: 18 other white-box ones. [] for none.'
        name: held_out_harnesses
      - default: '0'
        description: GPUs for each of the trainer's pods.
        name: train_gpus
      - default: '0'
        description: GPUs for each model server. With any, it is vLLM.
        name: engine_gpus
      - default: '1'
        description: How many rollout stages share each batch.
        name: workers
      - default: ''
        description: Runs with the same series name continue from one another. Set it for a schedule.
        name: series
      - default: ''
        description: 'Any other config keys, separated by spaces: train.steps=10 episode.max_turns=6'
        name: settings
      - default: ''
        description: 's3://bucket/folder, to resume a run. Empty: a new one under LORIMER_STORE.'
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        description: Check the settings, the store, MLflow and the cluster, and open the run.
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: start
    outputs:
      parameters:
      - name: location
        valueFrom:
          path: /tmp/outputs/location
      - name: round_numbers
        valueFrom:
          path: /tmp/outputs/round_numbers
      - name: worker_numbers
        valueFrom:
          path: /tmp/outputs/worker_numbers
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - prepare
      - --retries=2
      - --run={{inputs.parameters.run}}
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: 250m
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        description: Put the tasks through the gate, hold some out, and score the base model.
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: prepare
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - probe
      - --retries=2
      - --run={{inputs.parameters.run}}
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: 250m
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        description: Score the warm start, and measure each task's pass rate.
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: probe
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - curriculum
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --round={{inputs.parameters.round}}
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: 100m
          memory: 1Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - description: The round, from 1.
        name: round
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        description: Choose which tasks to rewrite. Fails at once unless the round before is complete.
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: curriculum
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - synthesis
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --round={{inputs.parameters.round}}
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: 250m
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - description: The round, from 1.
        name: round
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        description: Rewrite tasks, put them through the gate, and probe them.
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: synthesis
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - publish
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --output=report=/tmp/outputs/report.html
      - --output=metrics=/tmp/outputs/metrics
      - --output=product=/tmp/outputs/product
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: 100m
          memory: 1Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        description: Write the model, the summary and the report, and register the model in MLflow.
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: publish
    outputs:
      artifacts:
      - archive:
          none: {}
        name: report
        path: /tmp/outputs/report.html
      parameters:
      - name: metrics
        valueFrom:
          path: /tmp/outputs/metrics
      - name: product
        valueFrom:
          path: /tmp/outputs/product
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
