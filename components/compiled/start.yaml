# PIPELINE DEFINITION
# Name: lorimer-start-stage
# Description: Check the settings, the store, MLflow and the cluster, and open the run.
# Inputs:
#    engine_gpus: int [Default: 0.0]
#    goal: str [Default: 'train']
#    harnesses: str [Default: 'default']
#    held_out_harnesses: str [Default: 'default']
#    image: str
#    model: str [Default: 'HuggingFaceTB/SmolLM2-135M-Instruct']
#    rounds: int [Default: 2.0]
#    run: str [Default: 'new']
#    series: str [Default: 'none']
#    settings: str [Default: 'none']
#    tasks: str [Default: 'builtin']
#    train_gpus: int [Default: 0.0]
#    workers: int [Default: 1.0]
# Outputs:
#    base_model: system.Model
#    location: str
#    round_numbers: list
#    worker_numbers: list
components:
  comp-start:
    executorLabel: exec-start
    inputDefinitions:
      parameters:
        engine_gpus:
          defaultValue: 0.0
          description: GPUs for each model server. With any, it is vLLM.
          isOptional: true
          parameterType: NUMBER_INTEGER
        goal:
          defaultValue: train
          description: train, evaluate or synthesize.
          isOptional: true
          parameterType: STRING
        harnesses:
          defaultValue: default
          description: Harnesses to train in, like claude-code,codex,S0T1O2C0W1. The
            default is 18 white-box ones.
          isOptional: true
          parameterType: STRING
        held_out_harnesses:
          defaultValue: default
          description: Harnesses only to evaluate in, or none. The default is 18 other
            white-box ones.
          isOptional: true
          parameterType: STRING
        model:
          defaultValue: HuggingFaceTB/SmolLM2-135M-Instruct
          description: A Hugging Face name, or s3://bucket/folder.
          isOptional: true
          parameterType: STRING
        rounds:
          defaultValue: 2.0
          description: How many times to rewrite tasks, train and evaluate.
          isOptional: true
          parameterType: NUMBER_INTEGER
        run:
          defaultValue: new
          description: new, for a run under LORIMER_STORE, or s3://bucket/folder to
            resume one.
          isOptional: true
          parameterType: STRING
        series:
          defaultValue: none
          description: Runs with the same series name continue from one another. Set
            it for a schedule.
          isOptional: true
          parameterType: STRING
        settings:
          defaultValue: none
          description: 'Any other config keys, separated by spaces: train.steps=10
            episode.max_turns=6'
          isOptional: true
          parameterType: STRING
        tasks:
          defaultValue: builtin
          description: builtin, s3://bucket/folder, or a git repository as URL#REF:FOLDER.
          isOptional: true
          parameterType: STRING
        train_gpus:
          defaultValue: 0.0
          description: GPUs for each of the trainer's pods.
          isOptional: true
          parameterType: NUMBER_INTEGER
        workers:
          defaultValue: 1.0
          description: How many pods share a stage's episodes.
          isOptional: true
          parameterType: NUMBER_INTEGER
    outputDefinitions:
      artifacts:
        base_model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
      parameters:
        location:
          parameterType: STRING
        round_numbers:
          parameterType: LIST
        worker_numbers:
          parameterType: LIST
deploymentSpec:
  executors:
    exec-start:
      container:
        args:
        - stage
        - start
        - --retries=2
        - --goal={{$.inputs.parameters['goal']}}
        - --field=model={{$.inputs.parameters['model']}}
        - --field=tasks={{$.inputs.parameters['tasks']}}
        - --field=rounds={{$.inputs.parameters['rounds']}}
        - --field=harness.train={{$.inputs.parameters['harnesses']}}
        - --field=harness.held_out={{$.inputs.parameters['held_out_harnesses']}}
        - --field=train.gpus={{$.inputs.parameters['train_gpus']}}
        - --field=engine.gpus={{$.inputs.parameters['engine_gpus']}}
        - --field=cluster.workers={{$.inputs.parameters['workers']}}
        - --field=series={{$.inputs.parameters['series']}}
        - --settings={{$.inputs.parameters['settings']}}
        - --run={{$.inputs.parameters['run']}}
        - --output=location={{$.outputs.parameters['location'].output_file}}
        - --output=round_numbers={{$.outputs.parameters['round_numbers'].output_file}}
        - --output=worker_numbers={{$.outputs.parameters['worker_numbers'].output_file}}
        - --output=base_model={{$.outputs.artifacts['base_model'].path}}
        - --kubeflow-input={{$}}
        command:
        - lorimer
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.1
          memoryRequest: 1.073741824
          resourceCpuRequest: 100m
          resourceMemoryRequest: 1Gi
pipelineInfo:
  description: Check the settings, the store, MLflow and the cluster, and open the
    run.
  name: lorimer-start-stage
root:
  dag:
    outputs:
      artifacts:
        base_model:
          artifactSelectors:
          - outputArtifactKey: base_model
            producerSubtask: start
      parameters:
        location:
          valueFromParameter:
            outputParameterKey: location
            producerSubtask: start
        round_numbers:
          valueFromParameter:
            outputParameterKey: round_numbers
            producerSubtask: start
        worker_numbers:
          valueFromParameter:
            outputParameterKey: worker_numbers
            producerSubtask: start
    tasks:
      start:
        cachingOptions: {}
        componentRef:
          name: comp-start
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            engine_gpus:
              componentInputParameter: engine_gpus
            goal:
              componentInputParameter: goal
            harnesses:
              componentInputParameter: harnesses
            held_out_harnesses:
              componentInputParameter: held_out_harnesses
            model:
              componentInputParameter: model
            pipelinechannel--image:
              componentInputParameter: image
            rounds:
              componentInputParameter: rounds
            run:
              componentInputParameter: run
            series:
              componentInputParameter: series
            settings:
              componentInputParameter: settings
            tasks:
              componentInputParameter: tasks
            train_gpus:
              componentInputParameter: train_gpus
            workers:
              componentInputParameter: workers
        taskInfo:
          name: start
  inputDefinitions:
    parameters:
      engine_gpus:
        defaultValue: 0.0
        description: GPUs for each model server. With any, it is vLLM.
        isOptional: true
        parameterType: NUMBER_INTEGER
      goal:
        defaultValue: train
        description: train, evaluate or synthesize.
        isOptional: true
        parameterType: STRING
      harnesses:
        defaultValue: default
        description: Harnesses to train in, like claude-code,codex,S0T1O2C0W1. The
          default is 18 white-box ones.
        isOptional: true
        parameterType: STRING
      held_out_harnesses:
        defaultValue: default
        description: Harnesses only to evaluate in, or none. The default is 18 other
          white-box ones.
        isOptional: true
        parameterType: STRING
      image:
        description: The CPU stage image that `make images` pushed, like registry.example.com/team/lorimer:TAG.
        parameterType: STRING
      model:
        defaultValue: HuggingFaceTB/SmolLM2-135M-Instruct
        description: A Hugging Face name, or s3://bucket/folder.
        isOptional: true
        parameterType: STRING
      rounds:
        defaultValue: 2.0
        description: How many times to rewrite tasks, train and evaluate.
        isOptional: true
        parameterType: NUMBER_INTEGER
      run:
        defaultValue: new
        description: new, for a run under LORIMER_STORE, or s3://bucket/folder to
          resume one.
        isOptional: true
        parameterType: STRING
      series:
        defaultValue: none
        description: Runs with the same series name continue from one another. Set
          it for a schedule.
        isOptional: true
        parameterType: STRING
      settings:
        defaultValue: none
        description: 'Any other config keys, separated by spaces: train.steps=10 episode.max_turns=6'
        isOptional: true
        parameterType: STRING
      tasks:
        defaultValue: builtin
        description: builtin, s3://bucket/folder, or a git repository as URL#REF:FOLDER.
        isOptional: true
        parameterType: STRING
      train_gpus:
        defaultValue: 0.0
        description: GPUs for each of the trainer's pods.
        isOptional: true
        parameterType: NUMBER_INTEGER
      workers:
        defaultValue: 1.0
        description: How many pods share a stage's episodes.
        isOptional: true
        parameterType: NUMBER_INTEGER
  outputDefinitions:
    artifacts:
      base_model:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
    parameters:
      location:
        parameterType: STRING
      round_numbers:
        parameterType: LIST
      worker_numbers:
        parameterType: LIST
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-start:
          configMapAsVolume:
          - configMapName: lorimer-settings
            configMapNameParameter:
              runtimeValue:
                constant: lorimer-settings
            mountPath: /etc/lorimer/settings
            optional: true
          fieldPathAsEnv:
          - fieldPath: metadata.name
            name: LORIMER_POD
          - fieldPath: status.podIP
            name: LORIMER_POD_IP
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
              karpenter.sh/do-not-disrupt: 'true'
              prometheus.io/port: '24690'
              prometheus.io/scrape: 'true'
            labels:
              app.kubernetes.io/component: stage
              app.kubernetes.io/name: lorimer
              sidecar.istio.io/inject: 'false'
          secretAsVolume:
          - mountPath: /etc/lorimer/credentials
            optional: true
            secretName: lorimer-credentials
            secretNameParameter:
              runtimeValue:
                constant: lorimer-credentials
